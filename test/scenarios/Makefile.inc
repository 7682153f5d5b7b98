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
	-Wl,--wrap=strndup -Wl,--wrap=syscall -Wl,--wrap=timerfd_create -Wl,--wrap=shutdown \
	-Wl,--wrap=fopen -Wl,--wrap=getline -Wl,--wrap=__getdelim

EXTRA_DIST += test/scenarios/rdma_failures.sh
.PHONY: check-failures
if HAVE_GGA
TESTS += test/scenarios/rdma_failures.sh
test_scenarios_failures_SOURCES += test/scenarios/inject_verbs.c
test_scenarios_failures_LDADD += libweft_ib.la libweft_dgram.la libweft_ucs.la
test_scenarios_failures_LDFLAGS += \
	-Wl,--wrap=dlopen -Wl,--wrap=dlsym -Wl,--wrap=_ibv_query_gid_ex -Wl,--wrap=ibv_alloc_pd \
	-Wl,--wrap=ibv_create_ah -Wl,--wrap=ibv_create_comp_channel -Wl,--wrap=ibv_create_cq \
	-Wl,--wrap=ibv_create_qp -Wl,--wrap=ibv_create_srq -Wl,--wrap=ibv_get_device_list \
	-Wl,--wrap=ibv_modify_qp -Wl,--wrap=ibv_open_device -Wl,--wrap=ibv_query_device \
	-Wl,--wrap=ibv_reg_mr_iova2 -Wl,--wrap=mlx5dv_create_cq -Wl,--wrap=mlx5dv_create_qp \
	-Wl,--wrap=mlx5dv_devx_general_cmd -Wl,--wrap=mlx5dv_devx_obj_create \
	-Wl,--wrap=mlx5dv_query_device

check-failures: all-am test/scenarios/failures
	$(srcdir)/test/scenarios/rdma_failures.sh rc_mlx5,gga_mlx5 dc_mlx5 rc_verbs ud_verbs
endif

check_PROGRAMS += test/scenarios/guest
TESTS += test/scenarios/scenarios.tap
EXTRA_DIST += test/scenarios/scenarios.tap
test_scenarios_guest_SOURCES = test/scenarios/guest.c
