# A script named *.tap reports many results; test/tap.sh helps to write one.
TEST_EXTENSIONS = .tap .sh
TAP_LOG_DRIVER = env AM_TAP_AWK='$(AWK)' $(SHELL) $(top_srcdir)/buildlib/aux/tap-driver.sh
AM_TAP_LOG_DRIVER_FLAGS = --ignore-exit

TESTS += test/abi/abi.py test/tools/info.tap

# These preload the library into other programs, where a sanitizer's runtime would have to be first.
if !SANITIZED
TESTS += test/tools/run.tap test/mpi/jobs.tap test/install/install.tap
if HAVE_MLX5
TESTS += test/mpi/rdma.tap test/mpi/datagrams.tap
endif
endif

EXTRA_DIST += \
	test/abi/abi.py \
	test/install/install.tap \
	test/mpi/cases.h \
	test/mpi/check.c \
	test/mpi/check.h \
	test/mpi/collective.c \
	test/mpi/datagrams.tap \
	test/mpi/datatype.c \
	test/mpi/jobs.tap \
	test/mpi/main.c \
	test/mpi/p2p.c \
	test/mpi/rdma.tap \
	test/mpi/rma.c \
	test/mpi/shmem.c \
	test/mpi/threads.c \
	test/tap.sh \
	test/threads.sh \
	test/tools/info.tap \
	test/tools/run.tap

.PHONY: check-threads memcheck thread-tests

# For a build with --enable-sanitizer=thread.
thread-tests: all-am test/gtest/gtest_ucp
check-threads: thread-tests
	$(MAKE) $(AM_MAKEFLAGS) check-TESTS TESTS=test/threads.sh check_PROGRAMS=

# MEMCHECK_FLAGS go to run.sh, for example "-f 'Tag.*' shm".
memcheck: all-am test/gtest/gtest_ucp
	$(AM_TESTS_ENVIRONMENT) $(srcdir)/test/gtest/run.sh \
	    -u 'valgrind --quiet --error-exitcode=1 --leak-check=full --fair-sched=yes' $(MEMCHECK_FLAGS)
