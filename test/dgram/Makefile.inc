# None of these targets is part of `make check`; docs/datagrams.md describes them.
EXTRA_DIST += \
	test/dgram/collective.c \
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
reposting-modules: all test/gtest/gtest_uct
	for order in after:-DUD_REPOST=0,~0U,~0U,1 before:-DUD_REPOST=0,1,~0U,~0U \
	    deeper:-DUD_REPOST=32,~0U,~0U,1 weft:; do \
	    rm -f src/uct/ib/ud.lo && $(MKDIR_P) reposting/$${order%:*} && \
	    $(MAKE) $(AM_MAKEFLAGS) CPPFLAGS="$(CPPFLAGS) $${order#*:}" lib/weft/ib.la && \
	    cp lib/weft/ib.so reposting/$${order%:*}/ || exit; \
	done
	mpicc.openmpi -O2 -I$(srcdir)/src -o reposting/collective $(srcdir)/test/dgram/collective.c
	$(CC) -O2 -g -D_GNU_SOURCE -I$(srcdir)/src -o reposting/instructions \
	    $(srcdir)/test/ib/instructions.c -Llib -lucp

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
