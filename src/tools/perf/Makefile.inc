if HAVE_JANSSON
perf_common_sources = \
	src/tools/perf/perf.h \
	src/tools/perf/cases.c \
	src/tools/perf/common.c

bin_weft_SOURCES += \
	$(perf_common_sources) \
	src/tools/perf/driver.h \
	src/tools/perf/compare.c \
	src/tools/perf/main.c \
	src/tools/perf/report.c \
	src/tools/perf/trial.c
bin_weft_CPPFLAGS += $(JANSSON_CFLAGS)
bin_weft_LDADD += $(JANSSON_LIBS)

# A program of its own, so that nothing of Weft is in the process that measures another library.
module_PROGRAMS += lib/weft/perf-worker
lib_weft_perf_worker_SOURCES = \
	$(perf_common_sources) \
	src/tools/perf/worker/worker.h \
	src/tools/perf/worker/session.h \
	src/tools/perf/worker/bare.c \
	src/tools/perf/worker/lanes.c \
	src/tools/perf/worker/main.c \
	src/tools/perf/worker/messages.c \
	src/tools/perf/worker/pattern.c \
	src/tools/perf/worker/peers.c \
	src/tools/perf/worker/rma.c \
	src/tools/perf/worker/session.c

dist_man_MANS += docs/man/weft-perf.1
TESTS += test/apps/perf.sh
endif

EXTRA_DIST += test/apps/perf.sh test/apps/perf_shim.c contrib/compare.sh contrib/compare
