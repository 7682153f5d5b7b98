# None of these targets is part of `make check`; docs/datagrams.md describes them.
EXTRA_DIST += \
	test/dgram/alltoall.c \
	test/dgram/compare.sh \
	test/dgram/gso.c \
	test/dgram/pair.h \
	test/dgram/reposting.sh \
	test/dgram/rxd.c \
	test/softroce/boot.sh \
	test/softroce/guest.sh \
	test/softroce/suites.tap
CLEANFILES += test/dgram/gso test/dgram/rxd

compare-udp: all
	$(MKDIR_P) test/dgram
	$(CC) $(CFLAGS) -D_GNU_SOURCE -o test/dgram/gso $(srcdir)/test/dgram/gso.c
	$(CC) $(CFLAGS) -D_GNU_SOURCE -o test/dgram/rxd $(srcdir)/test/dgram/rxd.c \
	    $${FABRIC_FLAGS-} -lfabric
	$(srcdir)/test/dgram/compare.sh

# Each order is a value of UD_REPOST. The last is the usual one, which the build tree then keeps.
reposting-modules: all
	for order in after:-DUD_REPOST=~0U,1,~0U before:-DUD_REPOST=1,~0U,~0U weft:; do \
	    rm -f src/uct/ib/ud.lo && $(MKDIR_P) reposting/$${order%:*} && \
	    $(MAKE) $(AM_MAKEFLAGS) CPPFLAGS="$(CPPFLAGS) $${order#*:}" lib/weft/ib.la && \
	    cp lib/weft/ib.so reposting/$${order%:*}/ || exit; \
	done
	mpicc.openmpi -O2 -o reposting/alltoall $(srcdir)/test/dgram/alltoall.c

compare-reposting: reposting-modules
	$(srcdir)/test/dgram/reposting.sh

clean-local: clean-dgram
clean-dgram:
	rm -rf reposting softroce

if HAVE_GTEST
EXTRA_PROGRAMS += test/softroce/kernel
CLEANFILES += test/softroce/kernel
test_softroce_kernel_SOURCES = test/softroce/kernel.cc
test_softroce_kernel_CPPFLAGS = $(gtest_cppflags)
test_softroce_kernel_LDADD = $(test_gtest_gtest_ucp_LDADD)
test_softroce_kernel_LDFLAGS = $(test_gtest_gtest_ucp_LDFLAGS)
endif

# The guest is too slow for compiling, and cannot write here.
check-softroce: all test/gtest/gtest_uct test/gtest/gtest_ucp test/softroce/kernel
	$(MKDIR_P) softroce
	mpicc.openmpi -O2 -D_GNU_SOURCE -pthread -o softroce/mpi_test \
	    $(filter-out %/shmem.c,$(wildcard $(srcdir)/test/mpi/*.c))
	$(srcdir)/test/softroce/boot.sh $(abs_srcdir)/test/softroce/suites.tap
