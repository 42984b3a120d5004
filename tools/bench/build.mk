# The C build that is timed: two of the benchmark's own files, linked and then run.
VPATH := $(dir $(MAKEFILE_LIST))

check: filter
	./filter true

filter: filter.o allowed.o
	gcc -o $@ $^

%.o: %.c
	gcc -O1 -c $<
