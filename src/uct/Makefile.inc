noinst_LTLIBRARIES += libweft_uct.la
libweft_uct_la_SOURCES = \
	src/uct/devices.c \
	src/uct/devices.h \
	src/uct/ip.c \
	src/uct/ip.h \
	src/uct/self.c \
	src/uct/shm/connect.c \
	src/uct/shm/copy.c \
	src/uct/shm/distance.c \
	src/uct/shm/file.c \
	src/uct/shm/receive.c \
	src/uct/shm/send.c \
	src/uct/shm/segment.h \
	src/uct/shm/shm.c \
	src/uct/shm/shm.h \
	src/uct/tcp/connect.c \
	src/uct/tcp/iface.c \
	src/uct/tcp/link.c \
	src/uct/tcp/listen.c \
	src/uct/tcp/receive.c \
	src/uct/tcp/send.c \
	src/uct/tcp/splice.c \
	src/uct/tcp/tcp.h \
	src/uct/tcp/wire.h \
	src/uct/uct.h
