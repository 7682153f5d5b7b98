vfs_tests = test/vfs/pages.py test/vfs/mount.py test/vfs/traffic.py
EXTRA_DIST += $(vfs_tests) test/vfs/harness.py

if HAVE_JANSSON
TESTS += $(vfs_tests)
AM_TESTS_ENVIRONMENT += export PYTHONDONTWRITEBYTECODE=1;
if HAVE_FUSE
AM_TESTS_ENVIRONMENT += export HAVE_FUSE=yes;
endif

check_PROGRAMS += test/vfs/publisher test/vfs/peer
test_vfs_publisher_LDADD = libweft_ucs.la
test_vfs_peer_LDADD = lib/libucp.la
test_vfs_peer_LDFLAGS = -no-install -Wl,-rpath,$(abs_top_builddir)/lib
endif
