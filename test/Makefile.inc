TESTS += test/abi/abi.py
EXTRA_DIST += test/abi/abi.py
