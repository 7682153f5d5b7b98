# Prints "PASSED FAILED SKIPPED" for the .trs files of a `make check`. A passing test that ran
# googletest counts for as many cases as its log reports.
/^:test-result: (FAIL|XPASS|ERROR)/ { failed++ }
/^:test-result: SKIP/ { skipped++ }
/^:test-result: PASS$/ {
    log_file = FILENAME
    sub(/trs$/, "log", log_file)
    cases = 0
    while ((getline line <log_file) > 0) {
        if (line !~ /^\[  (PASSED |SKIPPED) \] [0-9]+ tests?[.,]/)
            continue
        split(line, word, " ")
        cases += word[4]
        if (word[2] == "PASSED")
            passed += word[4]
        else
            skipped += word[4]
    }
    close(log_file)
    passed += cases == 0
}
/^:test-result: PASS ./ { passed++ }
END { print passed + 0, failed + 0, skipped + 0 }
