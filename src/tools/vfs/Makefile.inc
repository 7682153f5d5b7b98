# What `weft vfs`, `weft top` and the fuzzer share.
vfs_tree_sources = src/tools/vfs/tree.c src/tools/vfs/tree.h
bin_weft_SOURCES += \
	$(vfs_tree_sources) \
	src/tools/vfs/processes.c \
	src/tools/vfs/processes.h

if HAVE_JANSSON
bin_weft_SOURCES += \
	src/tools/vfs/dump.c \
	src/tools/vfs/main.c \
	src/tools/vfs/prometheus.c \
	src/tools/vfs/vfs.h
dist_man_MANS += docs/man/weft-vfs.1

if HAVE_FUSE
bin_weft_SOURCES += src/tools/vfs/filesystem.c src/tools/vfs/mount.c
bin_weft_CPPFLAGS += -DFUSE_USE_VERSION=31 $(FUSE_CFLAGS)
bin_weft_LDADD += $(FUSE_LIBS)
endif
endif
