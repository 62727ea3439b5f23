# These need the released programs, which scripts/test builds with scripts/lib/released.sh.
lockstep_python_test(Upgrade.HaproxyReplacement replacement_test)
lockstep_python_test(Upgrade.Live live_test)
lockstep_python_test(Upgrade.StoredData stored_data_test)
