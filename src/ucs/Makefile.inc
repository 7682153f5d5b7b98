noinst_LTLIBRARIES += libweft_ucs.la
libweft_ucs_la_SOURCES = \
	src/ucs/background.c \
	src/ucs/background.h \
	src/ucs/base.h \
	src/ucs/beacon.c \
	src/ucs/beacon.h \
	src/ucs/config.c \
	src/ucs/config.h \
	src/ucs/counters.c \
	src/ucs/counters.h \
	src/ucs/idle.c \
	src/ucs/idle.h \
	src/ucs/list.h \
	src/ucs/lock.c \
	src/ucs/lock.h \
	src/ucs/log.c \
	src/ucs/log.h \
	src/ucs/pages.h \
	src/ucs/poller.c \
	src/ucs/poller.h \
	src/ucs/pool.c \
	src/ucs/pool.h \
	src/ucs/process.c \
	src/ucs/process.h \
	src/ucs/status.c \
	src/ucs/table.c \
	src/ucs/table.h
