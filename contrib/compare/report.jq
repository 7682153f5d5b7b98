# Turns compare.sh's results, each with the name of its section, into Markdown.
def short: if . == null then "" elif . == 0 then "0"
  else pow(10; 2 - (log10 | floor) | [., 0] | max) as $scale | . * $scale | round / $scale | tostring
  end;
def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;
def in_order(key): reduce (.[] | key) as $x ([]; if index([$x]) then . else . + [$x] end);
def row: "| " + (map(tostring | gsub("(?<c>[|<`*\\\\])"; "\\\(.c)")) | join(" | ")) + " |";
def table($title; $heading; rows):
  select(length > 0) | "## \($title)\n", ($heading | row), ($heading | map("---") | row),
  (rows | row), "";
def sections($pattern): map(select(.section | test($pattern)));

def figure($name): (.results[] | select(.library == $name) | if .error then "failed" else .value | short end) // "";
def ratio($name): (.results[] | select(.library == $name) | .ratio) // null;
def libraries: map(.results[]) | in_order(.library);

def targets($title): libraries as $names |
  table($title; ["Case", "Unit"] + $names + ["Ratio", "Target", "Met", "Bare ratio"];
    .[] | [.title, .unit, figure($names[]), (ratio("Weft") | short), .target,
      (if ratio("Weft") >= (.target | tonumber) then "yes" else "no" end), (ratio("bare") | short)]);

def others($title): libraries as $names |
  table($title; ["Case", "Unit"] + $names + ["Ratio"];
    .[] | [.title, .unit, figure($names[]), (ratio("Weft") | short)]);

def scale: table("Weft as queues and peers grow"; ["Case", "Transport", "Number", "Result", "Unit"];
  .[] | [.title, .transport, .window, figure("Weft"), .unit]);

def sweeps: table("Size sweeps";
    ["Sweep", "Sizes", "Median ratio", "Lowest ratio", "at bytes", "Sizes below 0.95"];
    group_by(.section)[] | map({title, size, ratio: ratio("Weft")} | select(.ratio)) |
    select(length > 0) | min_by(.ratio) as $worst |
    [.[0].title, length, (map(.ratio) | median | short), ($worst.ratio | short), $worst.size,
      (map(select(.ratio < 0.95).size | tostring) | join(", "))]),
  (select(length > 0) | "![The size sweeps](sweep.svg)\n");

# Of the runs of one metric: the median over the rounds of how far $who is ahead of the best rival.
def paired_ratio($who): map(select(.contender == $who)) as $own |
  [map(select(.contender | endswith("Weft") | not)) | group_by(.contender)[] |
    [.[] as $rival | $own[] | select(.round == $rival.round) |
      if .metric | endswith("(us)") then $rival.value / .value else .value / $rival.value end] |
    select(length > 0) | median] | min;

def mpi: map(select(.value > 0)) | in_order(.metric) as $metrics |
  table(.[0].title; ["MPI"] + $metrics;
    in_order(.contender)[] as $who | [$who, ($metrics[] as $metric |
      map(select(.metric == $metric)) |
      (map(select(.contender == $who).value) | if length > 0 then median else null end | short) +
      ((select($who | endswith("Weft")) | paired_ratio($who) // empty | " (\(short)x)") // ""))]);

"# Weft beside UCX\n",
"On \($machine). A ratio is the median of paired runs against the best rival; above 1, Weft is ahead.\n",
(sections("^shm$") | targets("Shared memory")),
(sections("^tcp$") | targets("TCP")),
(sections("^rest-shm$") | others("Other cases over shared memory")),
(sections("^rest-tcp$") | others("Other cases over TCP")),
(sections("^scale$") | scale),
(sections("^sweep-") | sweeps),
(map(select(.contender)) | in_order(.section)[] as $name | map(select(.section == $name)) | mpi),
([.[] | (.results[]? // .) as $run | select($run.error) |
    {case: [.section, .title, $run.library // .contender], size, error: $run.error}] |
  table("Failed runs"; ["Section", "Case", "Contender", "Bytes", "First cause"];
    group_by(.case)[] | .[0].case + [(map(.size // empty | tostring) | join(", ")), .[0].error]))
