// Sources that are invalid when they are published, or are corrupted afterwards.
#include "common/base/text.h"
#include "tests/integration/data/fixture.h"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;

class BadInput : public FetchTest {
 protected:
  BadInput() { ResetSourceTree(); }

  void ResetSourceTree() {
    RemoveTree(origin / "tree");
    WriteTestFile(origin / "tree/sub/payload", MakeRandomBytes(100'000, 1));
    WriteTestFile(origin / "tree/words", "words");
  }

  void ExpectFetchFails(const Artifact& artifact,
                        const testing::Matcher<std::string>& expected_error) {
    ClearNodeDirectory();
    EXPECT_THAT(FetchVersion("T1", artifact), expected_error) << artifact.source;
    EXPECT_THAT(version_directory.ListVersions(), IsEmpty());
  }
};

const std::map<std::string, std::string> kErrorByCorruptionScript{
    {"rm tree/sub/payload", "is missing"},
    {"truncate -s 99999 tree/sub/payload", "has 99999 bytes"},
    {"truncate -s 0 tree/sub/payload", "has 0 bytes"},
    {"echo >>tree/sub/payload", "has 100001 bytes"},
    {"printf broken | dd of=tree/sub/payload bs=1 seek=70000 conv=notrunc", "has been altered"}};

TEST_F(BadInput, AMissingShortOrAlteredFileIsNamed) {
  std::vector<std::string> source_roots{origin.root(), origin.http_url(), origin.no_ranges_url()};
  if (origin.StartS3()) source_roots.push_back(Origin::s3_url());
  for (const auto& [corruption_script, expected_error] : kErrorByCorruptionScript) {
    for (const std::string& source_root : source_roots) {
      ResetSourceTree();
      origin.RunShell("lockstep pack tree");
      const Artifact artifact = Publish(source_root + "/tree");
      origin.RunShell(corruption_script);
      ExpectFetchFails(artifact, AllOf(HasSubstr(source_root + "/tree/sub/payload "),
                                       HasSubstr(expected_error)));
    }
    EXPECT_THAT(GetPublishError(origin / "tree"),
                AllOf(HasSubstr("has changed since it was packed"),
                      HasSubstr("\"sub/payload\" " + expected_error)));
  }
}

TEST_F(BadInput, WithNoManifestModificationTimesIdentifyTheChangedFile) {
  for (const auto& [corruption_script, expected_error] : kErrorByCorruptionScript) {
    ResetSourceTree();
    origin.RunShell("find tree -exec touch -d yesterday {} +");
    const Artifact artifact = Publish(origin / "tree");
    origin.RunShell(corruption_script);
    ExpectFetchFails(artifact, HasSubstr(expected_error == "is missing"
                                             ? "changed since then: \"sub\""
                                             : "changed since then: \"sub/payload\""));
  }
}

TEST_F(BadInput, OneFileWithNoManifestIsCheckedToo) {
  for (const auto& [corruption_script, expected_error] : kErrorByCorruptionScript) {
    for (const std::string& source_root : {origin.root().string(), origin.http_url()}) {
      ResetSourceTree();
      const Artifact artifact = Publish(source_root + "/tree/sub/payload");
      origin.RunShell(corruption_script);
      ExpectFetchFails(artifact, HasSubstr("/tree/sub/payload"));
    }
  }
}

TEST_F(BadInput, AStaleReplacedOrCorruptManifestIsRefused) {
  origin.RunShell("lockstep pack tree");
  const std::string url = origin.http_url() + "/tree";
  const Artifact artifact = Publish(url);
  origin.RunShell("chmod 700 tree/sub");
  EXPECT_THAT(GetPublishError(origin / "tree"), HasSubstr("a mode differs"));
  origin.RunShell("lockstep pack tree");
  ExpectFetchFails(artifact, HasSubstr("was it packed again?"));
  origin.RunShell("echo x >tree/added");
  EXPECT_THAT(GetPublishError(origin / "tree"), HasSubstr("\"added\" is new"));

  for (const auto& [corruption_script, expected_error] : std::map<std::string, std::string>{
           {"truncate -s 100 $file", "it is truncated"},
           {"printf x | dd of=$file bs=1 seek=100 conv=notrunc", "it is corrupt"},
           {"echo '<html>' >$file", "it is not a manifest"},
           {": >$file", "it is not a manifest"}}) {
    origin.RunShell("lockstep pack tree; file=tree/lockstep.manifest; " + corruption_script);
    EXPECT_THAT(GetPublishError(url), HasSubstr("/tree/lockstep.manifest: " + expected_error));
    ExpectFetchFails(artifact, HasSubstr("/tree/lockstep.manifest: " + expected_error));
  }
}

TEST_F(BadInput, AManifestThatDisagreesWithItsParentsIsRefused) {
  origin.RunShell("lockstep pack tree/sub; echo x >tree/sub/added; lockstep pack tree");
  EXPECT_THAT(GetPublishError(origin.http_url() + "/tree/sub"),
              HasSubstr("disagree: \"added\" is missing"));
}

TEST_F(BadInput, ADirectoryWithAnEscapingLinkOrAPipeIsRefused) {
  for (const auto& [script, expected_error] : std::map<std::string, std::string>{
           {"ln -s ../.. tree/sub/out", "may lead outside"},
           {"ln -s $PWD/tree/words tree/out", "may lead outside"},
           {"ln -s . tree/self; ln -s self/.. tree/out", "may lead outside"},
           {"mkfifo tree/pipe", "device, pipe or socket"}}) {
    ResetSourceTree();
    const Artifact artifact = Publish(origin / "tree");
    origin.RunShell(script + "; if lockstep pack tree; then false; fi");
    EXPECT_THAT(GetPublishError(origin / "tree"), HasSubstr(expected_error)) << script;
    ExpectFetchFails(artifact, HasSubstr(expected_error));
  }
}

TEST_F(BadInput, APipeThatReplacesAPackedFileDoesNotBlock) {
  origin.RunShell("lockstep pack tree");
  const Artifact artifact = Publish(origin / "tree");
  origin.RunShell("rm tree/words; mkfifo tree/words");
  ExpectFetchFails(artifact, HasSubstr("words is not a regular file"));
}

TEST_F(BadInput, ASharedSourceMustHaveASelfContainedDirectoryPerService) {
  origin.RunShell(
      R"(mkdir -p all/{a,b@0}; echo x >all/a/x; lockstep pack all; tar -C all -cf 1.tar .
    mkdir all/b@1; ln all/a/x all/b@1/x; tar -C all -cf 2.tar a b@0 b@1
    rm all/b@1/x; ln -s ../a/x all/b@1/x; tar -C all -cf 3.tar .)");
  const auto get_error = [](const std::string& source) {
    try {
      return FetchTest::PublishForAllServices({source}).at("b@1").location();
    } catch (const Error& error) {
      return std::string(error.what());
    }
  };
  EXPECT_THAT(get_error(origin.http_url() + "/all"), HasSubstr("has no directory b@1"));
  EXPECT_THAT(get_error(origin / "1.tar"), HasSubstr("has no directory b@1"));
  EXPECT_THAT(get_error(origin / "all/a/x"), HasSubstr("has no directory a"));
  EXPECT_THAT(get_error(origin / "3.tar"), HasSubstr("may lead outside"));
  ExpectFetchFails(PublishForAllServices({origin / "2.tar"}).at("b@1"),
                   HasSubstr("tar --hard-dereference"));
}

struct BadArchive {
  const char* name;
  const char* extension;
  const char* script;  // Runs in the source tree, and writes the archive to $out.
  const char* expected_error;
};

void PrintTo(const BadArchive& archive, std::ostream* out) { *out << archive.name; }

class BadArchives : public BadInput, public testing::WithParamInterface<BadArchive> {};

TEST_P(BadArchives, AreRefusedWhenPublishedAndWhenTheyReplaceAPublishedArchive) {
  const std::string name = std::string("t.") + GetParam().extension;
  const std::string script_prefix = "out=$PWD/" + name + "; cd tree; ";
  WriteTestFile(origin / "tree/padding", MakeRandomBytes(200'000, 2));
  origin.RunShell(script_prefix + (name == "t.zip" ? "zip -qr $out ." : "tar -acf $out ."));
  const Artifact path_artifact = Publish(origin / name);
  Artifact url_artifact = Publish(origin.http_url() + "/" + name);

  origin.RunShell(script_prefix + "rm $out padding; " + GetParam().script);
  const auto expected_error = AllOf(HasSubstr(name), HasSubstr(GetParam().expected_error));
  EXPECT_THAT(GetPublishError(origin / name), expected_error);
  EXPECT_THAT(GetPublishError(origin.http_url() + "/" + name), expected_error);
  ExpectFetchFails(url_artifact, HasSubstr("when it was published"));
  // As if the replacement had the same size.
  url_artifact.archive_bytes = fs::file_size(origin / name);
  for (const Artifact& artifact : {path_artifact, url_artifact}) {
    ExpectFetchFails(artifact, expected_error);
    EXPECT_THAT(GetKeys(DescribeTree(origin.home() / "node")),
                testing::ElementsAre("staging", "staging/digest", "versions"));
    EXPECT_FALSE(fs::exists(origin.home() / "escaped"));
  }
}

INSTANTIATE_TEST_SUITE_P(
    Each, BadArchives,
    testing::ValuesIn(std::vector<BadArchive>{
        {"ParentPath", "tar", "tar -Pcf $out --transform 's,words,../../../escaped,' words",
         "may lead outside"},
        {"AbsolutePath", "tar", "tar -Pcf $out --transform \"s,words,$HOME/escaped,\" words",
         "may lead outside"},
        {"ParentPathInZip", "zip", "cd sub; zip -q $out ../words", "may lead outside"},
        {"EscapingLink", "tar",
         "ln -s ../../.. up; tar -cf $out --transform 's,words,up/escaped,' up words",
         "may lead outside"},
        {"EscapingLinkInZip", "zip", "ln -s $HOME out; zip -qy $out out", "may lead outside"},
        {"FileBelowALink", "tar",
         "ln -s sub in; tar -cf $out --transform 's,words,in/words,' in words",
         "is a duplicate path"},
        {"EscapingHardLink", "tar",
         "ln words hard_link; tar -Pcf $out --transform 's,words,../../x,RS' words hard_link",
         "may lead outside"},
        {"Device", "tar", "tar -cf $out -C /dev null", "is a device"},
        {"DuplicatePath", "tar", "tar -cf $out words; tar -rf $out words", "is a duplicate path"},
        {"TruncatedInAFile", "tar", "tar -cf $out .; truncate -s 50000 $out", "truncated"},
        {"TruncatedBetweenFiles", "tar", "tar -cf $out words sub; truncate -s 1024 $out",
         "truncated"},
        {"TruncatedGzip", "tar.gz", "tar -acf $out .; truncate -s 50000 $out", "truncated"},
        {"TruncatedZstd", "tar.zst", "tar -acf $out .; truncate -s 50000 $out", "truncated"},
        {"TruncatedZip", "zip", "zip -qr $out .; truncate -s -30 $out", "truncated"},
        {"CorruptZip", "zip",
         "zip -0qr $out .; printf bad | dd of=$out bs=1 seek=50000 conv=notrunc", "corrupt"},
        {"CorruptZstd", "tar.zst",
         "tar -acf $out .; printf bad | dd of=$out bs=1 seek=50000 conv=notrunc", "corrupt"},
        {"NotAnArchive", "tar.gz", "yes '<html>' | head -n 500 >$out || true",
         "not an archive of this type"},
        {"DecompressionBomb", "tar.zst", "truncate -s 257M zeros; tar -acf $out zeros",
         "expands past the limit of 256.0 MiB"}}),
    [](const auto& archive) { return archive.param.name; });

TEST_F(BadInput, CorruptionThatOnlyAGzipChecksumDetectsIsRefused) {
  origin.RunShell("tar -C tree -czf t.tar.gz .");
  const Artifact artifact = Publish(origin.http_url() + "/t.tar.gz");
  origin.RunShell("printf bad | dd of=t.tar.gz bs=1 seek=50000 conv=notrunc");
  EXPECT_THAT(GetPublishError(origin / "t.tar.gz"), HasSubstr("gzip checksum"));
  EXPECT_THAT(GetPublishError(origin.http_url() + "/t.tar.gz"), HasSubstr("gzip checksum"));
  ExpectFetchFails(artifact, HasSubstr("t.tar.gz is not what was published"));
}

// The tar's end marker is decompressed one buffer before the checksum is read.
TEST_F(BadInput, CorruptionThatOnlyAZstdChecksumDetectsIsRefused) {
  WriteTestFile(origin / "tree/random", MakeRandomBytes(252 << 10, 1));
  origin.RunShell(R"(tar -C tree -acf t.tar.zst random
    printf bad | dd of=t.tar.zst bs=1 seek=50000 conv=notrunc)");
  EXPECT_THAT(GetPublishError(origin / "t.tar.zst"), HasSubstr("it is corrupt"));
}

TEST_F(BadInput, AnArchiveReplacedByAnotherValidArchiveIsRefused) {
  origin.RunShell("tar -C tree -cf t.tar .; lockstep pack t.tar");
  const Artifact artifact = Publish(origin.http_url() + "/t.tar");
  origin.RunShell("printf wordz >tree/words; tar -C tree -cf t.tar .");
  ExpectFetchFails(artifact, HasSubstr("\"words\" has been altered"));
  EXPECT_THAT(GetPublishError(origin / "t.tar"), HasSubstr("has changed since it was packed"));
  origin.RunShell("printf longer >tree/words; tar -C tree -cf t.tar .");
  ExpectFetchFails(artifact, HasSubstr("contains more than was published"));
}

}  // namespace
}  // namespace lockstep::test
