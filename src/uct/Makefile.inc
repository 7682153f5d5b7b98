noinst_LTLIBRARIES += libweft_uct.la
libweft_uct_la_SOURCES = \
	src/uct/devices.c \
	src/uct/devices.h \
	src/uct/ip.c \
	src/uct/ip.h \
	src/uct/uct.h
