# The layers are linked in, not libucp.so: `weft perf` opens whichever libucp it is asked to measure.
bin_PROGRAMS += bin/weft
bin_weft_SOURCES = \
	src/tools/weft.c \
	src/tools/tools.h \
	src/tools/info.c \
	src/tools/launch.c \
	src/tools/run.c
bin_weft_CPPFLAGS = $(AM_CPPFLAGS) \
	-DWEFT_BIN_TO_LIB="\"$$(realpath -ms --relative-to='$(bindir)' '$(libdir)')\""
bin_weft_LDADD = $(weft_layers)
