examplesdir = $(docdir)/examples
dist_examples_DATA = \
	contrib/examples/am_client_server.c \
	contrib/examples/example.h \
	contrib/examples/mpi_bench.c \
	contrib/examples/rma.c \
	contrib/examples/tag_hello.c

EXTRA_DIST += \
	.ci/run \
	buildlib/count.awk \
	buildlib/lint.sh \
	buildlib/packages.txt \
	buildlib/steps.sh \
	contrib/demo.sh \
	contrib/local-mpi.sh \
	contrib/packaging/make-deb.sh \
	contrib/test.sh

.PHONY: deb
deb: all
	MAKE='$(MAKE)' $(srcdir)/contrib/packaging/make-deb.sh $(VERSION) '$(prefix)' '$(bindir)' \
	    '$(mandir)' $(DEB_OUTPUT)
CLEANFILES += weft_*.deb
