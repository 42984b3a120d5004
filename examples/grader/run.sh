#!/bin/sh
# Gives `input` to each submission, and holds what it prints against `expected`.
set -eu
guest=grader-$$ out=$(mktemp -d)
vmpl guest start $guest --share .:ro --timeout 1h
trap 'vmpl guest stop $guest; rm -r "$out"' EXIT

for submission in submissions/*.py; do
    rm -f "$out/report"
    vmpl run --guest $guest -p policy.toml --report "$out/report" -- \
        /usr/bin/python3 -I -c "$(cat "$submission")" <input 2>/dev/null | head -c 1M >"$out/answer"
    cmp -s "$out/answer" expected && answer=right || answer=wrong
    jq -r --arg name "$submission: $answer" \
        '"\($name), ended by \(.cause) with \(.status) after \(.cpu_seconds) s"' "$out/report"
done
