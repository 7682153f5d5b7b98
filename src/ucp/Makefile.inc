noinst_LTLIBRARIES += libweft_ucp.la
libweft_ucp_la_SOURCES = \
	src/ucp/address.c \
	src/ucp/am.c \
	src/ucp/atomic.c \
	src/ucp/close.c \
	src/ucp/compat.c \
	src/ucp/context.c \
	src/ucp/core.h \
	src/ucp/datatype.c \
	src/ucp/datatype.h \
	src/ucp/endpoint.c \
	src/ucp/flush.c \
	src/ucp/listener.c \
	src/ucp/match.c \
	src/ucp/match.h \
	src/ucp/memory.c \
	src/ucp/progress.c \
	src/ucp/records.c \
	src/ucp/records.h \
	src/ucp/rendezvous.c \
	src/ucp/request.c \
	src/ucp/request.h \
	src/ucp/rkey.c \
	src/ucp/rma.c \
	src/ucp/rma.h \
	src/ucp/rma_target.c \
	src/ucp/send.c \
	src/ucp/stream.c \
	src/ucp/tag.c \
	src/ucp/transfer.c \
	src/ucp/ucm.c \
	src/ucp/version.c \
	src/ucp/wakeup.c \
	src/ucp/wire.h \
	src/ucp/wireup.c \
	src/ucp/worker.c
