# Whole jobs under faults; see docs/faults.md.
check_PROGRAMS += test/scenarios/soak
TESTS += test/scenarios/soak
test_scenarios_soak_SOURCES = test/scenarios/soak.c
test_scenarios_soak_LDADD = lib/libucp.la
test_scenarios_soak_LDFLAGS = -no-install -Wl,-rpath,$(abs_top_builddir)/lib

# Blocks in malloc's thread cache would count as held.
SOAK_SECONDS = 600
SOAK_SEED = 1
.PHONY: soak
soak: test/scenarios/soak
	GLIBC_TUNABLES=glibc.malloc.tcache_count=0 test/scenarios/soak $(SOAK_SECONDS) $(SOAK_SEED)

check_PROGRAMS += test/scenarios/failures
TESTS += test/scenarios/failures
test_scenarios_failures_SOURCES = \
	test/scenarios/failures.c \
	test/scenarios/inject.c \
	test/scenarios/inject.h
test_scenarios_failures_LDADD = $(weft_layers)
test_scenarios_failures_LDFLAGS = \
	-Wl,--wrap=accept4 -Wl,--wrap=aligned_alloc -Wl,--wrap=bind -Wl,--wrap=calloc \
	-Wl,--wrap=connect -Wl,--wrap=epoll_create1 -Wl,--wrap=epoll_ctl -Wl,--wrap=eventfd \
	-Wl,--wrap=fcntl -Wl,--wrap=free -Wl,--wrap=freeifaddrs -Wl,--wrap=fstat \
	-Wl,--wrap=ftruncate -Wl,--wrap=gethostname -Wl,--wrap=getifaddrs -Wl,--wrap=getpeername \
	-Wl,--wrap=getrandom -Wl,--wrap=getrlimit -Wl,--wrap=getsockname -Wl,--wrap=getsockopt \
	-Wl,--wrap=ioctl -Wl,--wrap=listen -Wl,--wrap=madvise -Wl,--wrap=malloc \
	-Wl,--wrap=memfd_create -Wl,--wrap=mmap -Wl,--wrap=mremap -Wl,--wrap=munmap \
	-Wl,--wrap=open -Wl,--wrap=process_vm_readv -Wl,--wrap=process_vm_writev \
	-Wl,--wrap=pthread_create -Wl,--wrap=realloc -Wl,--wrap=reallocarray -Wl,--wrap=recvmsg \
	-Wl,--wrap=sendmsg -Wl,--wrap=setsockopt -Wl,--wrap=socket -Wl,--wrap=stat \
	-Wl,--wrap=strndup -Wl,--wrap=syscall -Wl,--wrap=timerfd_create

check_PROGRAMS += test/scenarios/guest
TESTS += test/scenarios/scenarios.tap
EXTRA_DIST += test/scenarios/scenarios.tap
test_scenarios_guest_SOURCES = test/scenarios/guest.c
