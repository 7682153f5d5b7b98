# The engine is a library of its own, since the RDMA module links it too.
noinst_LTLIBRARIES += libweft_dgram.la
libweft_dgram_la_SOURCES = \
	src/uct/dgram/engine.c \
	src/uct/dgram/engine.h \
	src/uct/dgram/handshake.c \
	src/uct/dgram/iface.c \
	src/uct/dgram/iface.h \
	src/uct/dgram/internal.h \
	src/uct/dgram/queue.c \
	src/uct/dgram/receive.c \
	src/uct/dgram/recovery.c \
	src/uct/dgram/send.c \
	src/uct/dgram/wire.c \
	src/uct/dgram/wire.h

libweft_uct_la_SOURCES += src/uct/dgram/udp.c
libweft_uct_la_LIBADD = libweft_dgram.la
