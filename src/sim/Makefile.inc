if HAVE_SIM
bin_weft_SOURCES += src/tools/sim.c
bin_weft_LDADD += libweft_sim.la
dist_man_MANS += docs/man/weft-sim.1

noinst_LTLIBRARIES += libweft_sim.la
libweft_sim_la_SOURCES = \
	src/sim/control.c \
	src/sim/cq.c \
	src/sim/device.c \
	src/sim/devx.c \
	src/sim/doorbell.c \
	src/sim/event.c \
	src/sim/fabric.h \
	src/sim/fault.c \
	src/sim/launch.c \
	src/sim/memory.c \
	src/sim/object.c \
	src/sim/qp.c \
	src/sim/requester.c \
	src/sim/responder.c \
	src/sim/server.c \
	src/sim/sim.h \
	src/sim/sysfs.c \
	src/sim/unmap.c \
	src/sim/uverbs.c \
	src/sim/wire.h \
	src/sim/wqe.c

simincludedir = $(includedir)/weft/sim
siminclude_HEADERS = src/sim/control.h

# Never sanitized: it is preloaded into programs that are not.
module_LTLIBRARIES += lib/weft/libweft-sim.la
lib_weft_libweft_sim_la_SOURCES = src/sim/preload.c
lib_weft_libweft_sim_la_CFLAGS = $(filter-out $(SANITIZER_FLAGS),$(AM_CFLAGS))
lib_weft_libweft_sim_la_LDFLAGS = -module -avoid-version -Wl,-z,defs
endif
