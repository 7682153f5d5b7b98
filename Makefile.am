ACLOCAL_AMFLAGS = -I buildlib/aux -I buildlib/m4

AM_CPPFLAGS = -D_GNU_SOURCE -include config.h -I$(top_srcdir)/src
# Pairing two stores in a vector register takes more instructions than it saves on our fast paths.
AM_CFLAGS = -std=gnu11 -pthread -fno-semantic-interposition -fno-tree-slp-vectorize \
	$(WARNING_FLAGS) \
	-Wstrict-prototypes -Wmissing-prototypes $(SANITIZER_FLAGS)
AM_CXXFLAGS = -std=gnu++17 -pthread $(WARNING_FLAGS) $(SANITIZER_FLAGS)

# Modules and helper programs go to lib/weft, in the build tree as in the installed one.
moduledir = $(libdir)/weft
pkgconfigdir = $(libdir)/pkgconfig

# Each component's Makefile.inc adds to these.
bin_PROGRAMS =
check_PROGRAMS =
EXTRA_PROGRAMS =
module_PROGRAMS =
noinst_PROGRAMS =
module_LTLIBRARIES =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
dist_man_MANS =
dist_doc_DATA = CHANGELOG.md LICENSE README.md
pkgconfig_DATA = weft.pc ucx.pc
TESTS =
BUILT_SOURCES =
CLEANFILES =
EXTRA_DIST = autogen.sh .clang-format .clang-tidy

# What every test script may rely on.
AM_TESTS_ENVIRONMENT = export UCX_NET_DEVICES=lo WEFT=$(abs_top_builddir)/bin/weft \
	top_srcdir=$(abs_top_srcdir) top_builddir=$(abs_top_builddir);

include src/ucs/Makefile.inc
include src/uct/Makefile.inc
include src/uct/dgram/Makefile.inc
include src/uct/ib/Makefile.inc
include src/ucp/Makefile.inc
include src/ucp/api/Makefile.inc
include buildlib/library.inc
include src/tools/Makefile.inc
include src/sim/Makefile.inc
include src/tools/perf/Makefile.inc
include src/tools/vfs/Makefile.inc
include src/tools/top/Makefile.inc
include contrib/Makefile.inc
include docs/Makefile.inc
include test/Makefile.inc
include test/gtest/Makefile.inc
include test/sim/Makefile.inc
include test/gtest/uct/Makefile.inc
include test/gtest/ib/Makefile.inc
include test/ib/Makefile.inc
include test/gtest/dgram/Makefile.inc
include test/dgram/Makefile.inc
include test/vfs/Makefile.inc
include test/fuzz/Makefile.inc
include contrib/spark/Makefile.inc
include test/gtest/scenarios/Makefile.inc
include test/scenarios/Makefile.inc
