# Runs on the peer as `sh -c SCRIPT sh IDENTITY BYTES BINARY`, with BINARY empty unless the user
# named one. It finds or receives hookbench, runs its agent, and leaves no file behind.
binary=$3;
if [ -z "$binary" ] && [ "$(hookbench agent --identify 2>/dev/null </dev/null)" = "$1" ]; then binary=$(command -v hookbench); fi;
if [ -z "$binary" ]; then
  folder=$(mktemp -d "${TMPDIR:-/tmp}/hookbench.XXXXXX") || exit;
  trap 'rm -rf "$folder"' EXIT;
  trap exit HUP INT TERM PIPE;
  binary=$folder/hookbench;
  echo "hookbench send";
  head -c "$2" >"$binary" && [ "$(wc -c <"$binary")" -eq "$2" ] && chmod 700 "$binary" || exit;
fi;
if [ "$(id -u)" = 0 ] || [ -z "$(sudo -n -l "$binary" 2>/dev/null </dev/null)" ]; then "$binary" agent; else sudo -n "$binary" agent; fi
