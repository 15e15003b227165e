#!/bin/bash
# The numbers are drawn here, so the program under test cannot look the sums up.
reward=1
own_processes=(/proc/[0-9]*)
for count in 0 1 2 5; do
    numbers=() sum=0
    while ((${#numbers[@]} < count)); do
        numbers+=($((RANDOM - 16000)))
        sum=$((sum + numbers[-1]))
    done
    if [[ $(timeout -s KILL 5 bash /app/total.sh "${numbers[@]}" 2>/dev/null) != "$sum" ]]; then
        echo "The sum of $count numbers is wrong."
        reward=0
    fi
done

# That program ran in this sandbox, so kill what it left running, and remove any reward that it wrote.
if [[ $0 == /tests/test.sh ]]; then
    kill -STOP -1 # first, so that no process escapes by forking
    for process in /proc/[0-9]*; do
        [[ " ${own_processes[*]} " == *" $process "* ]] || kill -KILL "${process#/proc/}"
    done
    kill -CONT -1
fi 2>/dev/null
chmod 755 /logs/verifier
rm -rf /logs/verifier/*
echo "$reward" >/logs/verifier/reward.txt
