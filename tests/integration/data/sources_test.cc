// Fetches every source format over every transport, and compares the result with the source.
#include <cstdlib>

#include "tests/integration/data/fixture.h"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

class Sources : public FetchTest, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "s3" && !origin.StartS3()) GTEST_SKIP() << kNoS3ServerMessage;
  }

  [[nodiscard]] std::string GetLocation(const std::string& name) const {
    const std::map<std::string, std::string> roots{
        {"path", origin.root()},
        {"http", origin.http_url()},
        {"https", origin.https_url()},
        {"s3", Origin::s3_url()},
        {"no_ranges", origin.no_ranges_url()},
        {"password", origin.basic_auth_url()},
        {"redirect", origin.http_url() + Origin::MakeRedirectPath(origin.http_url().substr(7))}};
    return roots.at(GetParam()) + "/" + name;
  }

  // Writes a source with a subdirectory for each service.
  void WriteTree(bool s3_compatible_names) {
    for (const char* name : {"a b", "100%", "%41", "a+b", "why?", "#1", "a&b=c;d", "-",
                             "caf\u00E9 \u65E5\u672C", "~(x)*'\""}) {
      WriteTestFile(origin / "tree/a" / name, name);
    }
    // S3 has only UTF-8 keys, and rclone serves no control character.
    if (!s3_compatible_names) {
      for (const char* name : {"latin\xE9\xFF", "line\nbreak"})
        WriteTestFile(origin / "tree/a" / name, name);
    }
    WriteTestFile(origin / "tree/b@0/in side/random", MakeRandomBytes(300'000, 1));
    WriteTestFile(origin / "tree/b@1/words", "words");
    origin.RunShell(R"(cd tree/a
      mkdir -p no_files/inner read_only; touch empty; echo run >program; echo own >read_only/private
      ln program program_hard_link; ln -s ../program read_only/parent_link; ln -s nowhere dangling
      ln -s no_files directory_link; ln -s caf* unicode_link
      chmod 755 program; chmod 400 read_only/private; chmod 555 read_only; chmod 750 no_files
      chmod 666 empty)");
  }

  void ExpectFetchEquals(const Artifact& artifact, const fs::path& expected_directory) {
    ClearNodeDirectory();
    ASSERT_EQ(FetchVersion("T1", artifact), "") << artifact.location();
    ExpectVersionEquals("T1", expected_directory);
  }

  void ExpectRootAndSubdirectoriesFetch(const std::string& name, bool is_packed) {
    SCOPED_TRACE(name + (is_packed ? ", packed" : ""));
    ExpectFetchEquals(Publish(GetLocation(name)), origin / "tree");
    for (const auto& [service, artifact] : PublishForAllServices({GetLocation(name)})) {
      EXPECT_EQ(artifact.has_manifest, is_packed);
      ExpectFetchEquals(artifact, origin / "tree" / service);
    }
  }
};

TEST_P(Sources, ADirectoryIsFetchedIntact) {
  WriteTree(/*s3_compatible_names=*/GetParam() == "s3");
  if (GetParam() == "path") {
    ExpectRootAndSubdirectoriesFetch("tree", /*is_packed=*/false);
  } else {
    EXPECT_THAT(GetPublishError(GetLocation("tree")), HasSubstr("run `lockstep pack`"));
  }
  origin.RunShell("lockstep pack tree");
  ExpectRootAndSubdirectoriesFetch("tree", /*is_packed=*/true);

  const auto artifacts =
      PublishForAllServices({"a=" + GetLocation("tree/b@1/"), "b=" + GetLocation("tree")});
  ExpectFetchEquals(artifacts.at("a"), origin / "tree/b@1");
  ExpectFetchEquals(artifacts.at("b@0"), origin / "tree/b@0");
}

TEST_P(Sources, AFileIsFetchedIntact) {
  for (const size_t file_size : {size_t{0}, size_t{1}, kPieceBytes + 1}) {
    SCOPED_TRACE(file_size);
    WriteTestFile(origin / "one/model.bin", MakeRandomBytes(file_size, 1));
    origin.RunShell("chmod 644 one/model.bin");
    ExpectFetchEquals(Publish(GetLocation("one/model.bin")), origin / "one");

    origin.RunShell("chmod 750 one/model.bin; lockstep pack one/model.bin");
    const Artifact artifact = Publish(GetLocation("one/model.bin"));
    EXPECT_TRUE(artifact.has_manifest);
    ClearNodeDirectory();
    ASSERT_EQ(FetchVersion("T1", artifact), "");
    fs::remove(origin / "one/model.bin.lockstep");
    ExpectVersionEquals("T1", origin / "one");
  }
}

TEST_P(Sources, AnArchiveIsFetchedIntact) {
  WriteTree(/*s3_compatible_names=*/false);
  origin.RunShell(R"(cd tree; tar -cf ../t.tar .; tar --format=pax -czf ../t.tar.gz *
    tar --zstd -cf ../t.tar.zst .; zip -qry ../t.zip .)");
  for (const std::string name : {"t.tar", "t.tar.gz", "t.tar.zst", "t.zip"}) {
    ExpectRootAndSubdirectoriesFetch(name, /*is_packed=*/false);
    origin.RunShell("lockstep pack " + name);
    const Artifact artifact = PublishForAllServices({GetLocation(name)}).at("a");
    EXPECT_TRUE(artifact.has_manifest) << name;
    ExpectFetchEquals(artifact, origin / "tree/a");
  }
}

INSTANTIATE_TEST_SUITE_P(Transports, Sources,
                         testing::Values("path", "http", "https", "s3", "no_ranges", "password",
                                         "redirect"),
                         [](const auto& transport) { return transport.param; });

using SourceTypes = FetchTest;

TEST_F(SourceTypes, TheSameContentHasOneDigestInEverySourceType) {
  origin.RunShell(R"(mkdir -p tree/sub; echo x >tree/sub/x; ln tree/sub/x tree/y; ln -s y tree/z
    cd tree; tar -cf ../t.tar .; zip -qry ../t.zip .; tar -cf ../bare.tar sub/x y z)");
  for (const char* name : {"t.tar", "t.zip", "bare.tar"}) {
    EXPECT_EQ(Publish(origin / name).digest, Publish(origin / "tree").digest) << name;
  }
}

TEST_F(SourceTypes, SparseFilesAndLongNamesAreExtractedFromATar) {
  WriteTestFile(origin / "tree" / std::string(200, 'd') / std::string(255, 'f'), "long");
  WriteTestFile(origin / "tree/cafe\u0301", "decomposed");
  origin.RunShell(R"(cd tree; truncate -s 1M hole middle; echo x >>middle; truncate -s 3M middle
    tar -Scf ../gnu.tar .; tar --format=pax -Scf ../pax.tar .)");
  for (const char* name : {"gnu.tar", "pax.tar"}) {
    ClearNodeDirectory();
    ASSERT_EQ(FetchVersion("T1", Publish(origin / name)), "") << name;
    ExpectVersionEquals("T1", origin / "tree");
  }
}

TEST_F(SourceTypes, NamesThatAZipMarksAsUtf8ArePreserved) {
  WriteTestFile(origin / "tree/caf\u00E9 \u65E5\u672C", "words");
  origin.RunShell("cd tree; chmod 644 *; python3 -m zipfile -c ../t.zip *");
  ASSERT_EQ(FetchVersion("T1", Publish(origin / "t.zip")), "");
  ExpectVersionEquals("T1", origin / "tree");
}

TEST_F(SourceTypes, AManifestLongerThanTheFirstRequestIsReadWhole) {
  origin.RunShell("mkdir tree; for n in {1..400}; do echo $n >tree/$n; done; lockstep pack tree");
  std::vector<std::string> roots{origin.http_url(), origin.no_ranges_url()};
  if (origin.StartS3()) roots.push_back(Origin::s3_url());
  for (const std::string& root : roots) {
    ClearNodeDirectory();
    ASSERT_EQ(FetchVersion("T1", Publish(root + "/tree")), "");
    ExpectVersionEquals("T1", origin / "tree");
  }
}

TEST_F(SourceTypes, AFileInAUrlIsNamedWithoutItsEscapes) {
  WriteTestFile(origin / "one/a b%.bin", "x");
  origin.RunShell("chmod 644 one/*");
  ASSERT_EQ(FetchVersion("T1", Publish(origin.http_url() + "/one/a%20b%25.bin")), "");
  ExpectVersionEquals("T1", origin / "one");
}

class SourceAuthentication : public FetchTest {
 protected:
  SourceAuthentication() { origin.RunShell("mkdir tree; echo x >tree/x; lockstep pack tree"); }
};

TEST_F(SourceAuthentication, AnUntrustedCertificateIsRefused) {
  const Artifact artifact = Publish(origin.https_url() + "/tree");
  ::unsetenv("SSL_CERT_FILE");
  access = GetAccessFromEnvironment();
  EXPECT_THAT(GetPublishError(origin.https_url() + "/tree"), HasSubstr("certificate"));
  EXPECT_THAT(FetchVersion("T1", artifact), HasSubstr("certificate"));
}

TEST_F(SourceAuthentication, HttpsIsNeverRedirectedToHttp) {
  const std::string redirect_path = Origin::MakeRedirectPath(origin.http_url().substr(7));
  EXPECT_THAT(GetPublishError(origin.https_url() + redirect_path + "/tree"),
              HasSubstr("Unsupported protocol"));
}

TEST_F(SourceAuthentication, AWrongPasswordFailsAtOnce) {
  const Artifact artifact = Publish(origin.basic_auth_url() + "/tree");
  WriteTestFile(origin.home() / ".netrc", "machine 127.0.0.1 login node password wrong\n");
  EXPECT_THAT(FetchVersion("T1", artifact), HasSubstr("status 401"));
}

TEST_F(SourceAuthentication, S3VerifiesTheRequestSignature) {
  if (!origin.StartS3()) GTEST_SKIP() << kNoS3ServerMessage;
  const Artifact artifact = Publish(Origin::s3_url() + "/tree");
  // Not a 403: such a key is signed as the server expects.
  EXPECT_THAT(GetPublishError(Origin::s3_url() + "/line\nbreak.tar"),
              HasSubstr("status 404 (NoSuchKey)"));
  access.s3.secret_access_key = "wrong";
  EXPECT_THAT(FetchVersion("T1", artifact), HasSubstr("status 403 (SignatureDoesNotMatch)"));
  access.s3.secret_access_key = kS3Secret;
  access.s3.session_token = "";
  access.s3.region = "elsewhere-1";
  EXPECT_EQ(FetchVersion("T1", artifact), "");
}

}  // namespace
}  // namespace lockstep::test
