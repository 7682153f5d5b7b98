if HAVE_VERBS
# The module's code is a library too, so that its tests can look inside.
noinst_LTLIBRARIES += libweft_ib.la
libweft_ib_la_SOURCES = \
	src/uct/ib/device.c \
	src/uct/ib/events.c \
	src/uct/ib/greeter.c \
	src/uct/ib/greeter.h \
	src/uct/ib/handshake.c \
	src/uct/ib/ib.h \
	src/uct/ib/iface.c \
	src/uct/ib/link.c \
	src/uct/ib/link.h \
	src/uct/ib/memory.c \
	src/uct/ib/memory.h \
	src/uct/ib/path.c \
	src/uct/ib/post.c \
	src/uct/ib/post.h \
	src/uct/ib/qp.c \
	src/uct/ib/rcache.c \
	src/uct/ib/rcache.h \
	src/uct/ib/receive.c \
	src/uct/ib/receive.h \
	src/uct/ib/salvage.c \
	src/uct/ib/sq.c \
	src/uct/ib/sq.h \
	src/uct/ib/ud.c \
	src/uct/ib/verbs.c \
	src/uct/ib/wqe.h
libweft_ib_la_LIBADD = -libverbs

if HAVE_MLX5
libweft_ib_la_SOURCES += \
	src/uct/ib/mlx5/datapath.c \
	src/uct/ib/mlx5/dc.c \
	src/uct/ib/mlx5/doorbell.h \
	src/uct/ib/mlx5/mlx5.h \
	src/uct/ib/mlx5/queues.c \
	src/uct/ib/mlx5/rc.c
libweft_ib_la_LIBADD += -lmlx5
endif

if HAVE_GGA
libweft_ib_la_SOURCES += \
	src/uct/ib/mlx5/gga.c \
	src/uct/ib/mlx5/keys.c \
	src/uct/ib/mlx5/keys.h
endif

module_LTLIBRARIES += lib/weft/ib.la
lib_weft_ib_la_SOURCES =
lib_weft_ib_la_LIBADD = libweft_ib.la libweft_dgram.la libweft_ucs.la
EXTRA_lib_weft_ib_la_DEPENDENCIES = src/uct/ib/ib.map
lib_weft_ib_la_LDFLAGS = -module -avoid-version -Wl,--version-script=$(srcdir)/src/uct/ib/ib.map \
	-Wl,-z,defs
endif
EXTRA_DIST += src/uct/ib/ib.map
