EXTRA_DIST += test/ib/builds.tap test/ib/instructions.c test/ib/instructions.sh

.PHONY: check-rdma-builds compare-instructions
check-rdma-builds:
	$(srcdir)/test/ib/builds.tap

# UCX lists the library directories to compare with.
compare-instructions: all
	$(srcdir)/test/ib/instructions.sh $(UCX)
