#!/bin/sh
# Injects failures into the set-up of the named RDMA transports, on the software adapter. Start it in
# the build directory. With no names it takes a sample, since each transport needs half a minute.
[ $# -gt 0 ] || exec "${WEFT:-bin/weft}" sim test/scenarios/failures rc_mlx5,gga_mlx5 17
for transport; do
    "${WEFT:-bin/weft}" sim test/scenarios/failures "$transport" || failed=1
done
exit "${failed:-0}"
