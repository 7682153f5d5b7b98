# Turns the sweeps among compare.sh's results into a gnuplot script. Size 0 has no place on the axis.
def series($name; value):
  map(.size as $size | .results[] | select(.library == $name) | value // empty | "\($size) \(.)")
  + ["e"] | join("\n");

map(select((.section | startswith("sweep-")) and .size > 0)) | group_by(.section) |
"set multiplot layout \(length),2
set logscale x 2
set logscale y
set grid
set xrange [1:2**26]
set xtics ('1 B' 1, '16' 16, '256' 256, '4 KiB' 2**12, '64 KiB' 2**16, '1 MiB' 2**20, '16 MiB' 2**24)
set format y '%g'
unset mytics
set lmargin 12
set style data linespoints
set pointsize 0.4
set for [i=1:9] linetype i pointtype 7
set linetype 1 linecolor '#0060c0' linewidth 2
set linetype 2 linecolor '#e08000'
set linetype 3 linecolor '#808080'
set linetype 4 linecolor '#009060'",
(.[] | (.[0].results | map(.library)) as $names |
  "# row
set title '\(.[0].title)'
set ylabel '\(.[0].unit)'
set key \(if .[0].unit == "us" then "left top" else "right bottom" end) reverse Left
set autoscale y
set ytics autofreq 10
plot \($names | map("'-' title '\(gsub("'"; "''"))'") | join(", "))",
  ($names[] as $name | series($name; .value)),
  "set title 'Weft against the best UCX'
set ylabel 'ratio'
set yrange [*<0.5:4<*]
set ytics (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
plot '-' notitle, 1 notitle with lines linecolor 'black'",
  series("Weft"; .ratio))
