# Turns one --help into a section of a man page. `command` is a subcommand of `program`, or empty.

function escape_roff(text,    escaped, i, char) {
  for (i = 1; i <= length(text); i++) {
    char = substr(text, i, 1)
    escaped = escaped \
      (char == "\\" ? "\\e" : char == "-" ? "\\-" : char == "'" ? "\\(aq" : char)
  }
  return "\\&" escaped
}

function print_heading(text) {
  sub(/:$/, "", text)
  print (command == "" ? ".SH " toupper(text) : ".SS " text)
}

function print_item(label, description) {
  gsub(/^ +| +$/, "", label)
  print ".TP\n.B " escape_roff(label) "\n" escape_roff(description)
}

# An item is described from column 31: on its own line, or on the next if its label is too long.
pending_item != "" && /^   / { print_item(pending_item, substr($0, 31)); pending_item = ""; next }
pending_item != "" {
  print_item(substr(pending_item, 1, 30), substr(pending_item, 31))
  pending_item = ""
}
END { if (pending_item != "") print_item(substr(pending_item, 1, 30), substr(pending_item, 31)) }

NR == 1 && command == "" { print ".SH NAME\n" program " \\- " escape_roff($0); next }
NR == 1 { print ".SH " toupper(program " " command) "\n" escape_roff($0); next }
/^Usage: / {
  print (command == "" ? ".SH SYNOPSIS" : ".PP") "\n.B " escape_roff(substr($0, 8))
  next
}
/^$/ { block = ""; next }
block == "" && /^[A-Z][a-z ]*:$/ {
  print_heading($0)
  block = /^Examples/ ? "examples" : "list"
  next
}
block == "list" { pending_item = $0; next }
block == "" { print ".PP"; block = "prose" }
block == "examples" || /^ / { print ".nf\n" escape_roff($0) "\n.fi"; next }
{ print escape_roff($0) }
