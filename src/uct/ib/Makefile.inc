if HAVE_VERBS
# The module's code is a library too, so that its tests can look inside.
noinst_LTLIBRARIES += libweft_ib.la
libweft_ib_la_SOURCES = \
	src/uct/ib/device.c \
	src/uct/ib/events.c \
	src/uct/ib/ib.h \
	src/uct/ib/memory.c \
	src/uct/ib/memory.h \
	src/uct/ib/path.c \
	src/uct/ib/rcache.c \
	src/uct/ib/rcache.h \
	src/uct/ib/ud.c
libweft_ib_la_LIBADD = -libverbs

module_LTLIBRARIES += lib/weft/ib.la
lib_weft_ib_la_SOURCES =
lib_weft_ib_la_LIBADD = libweft_ib.la libweft_dgram.la libweft_ucs.la
EXTRA_lib_weft_ib_la_DEPENDENCIES = src/uct/ib/ib.map
lib_weft_ib_la_LDFLAGS = -module -avoid-version -Wl,--version-script=$(srcdir)/src/uct/ib/ib.map \
	-Wl,-z,defs
endif
EXTRA_DIST += src/uct/ib/ib.map
