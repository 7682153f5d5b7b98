dist_man_MANS += docs/man/weft.1 docs/man/weft-run.1 docs/man/weft-info.1

# Beside the README as in the source tree, so that its links hold.
manualdir = $(docdir)/docs
manual_DATA = $(wildcard $(srcdir)/docs/*.md $(srcdir)/docs/*.png)
EXTRA_DIST += $(manual_DATA)
