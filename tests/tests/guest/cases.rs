//! Programs that are made of cases: see `programs/case.h`.

use std::path::Path;
use std::process::Command;

use vmpl_tests::{Link, Test};

/// Builds the program, and asks it for its cases.
pub fn build(t: &Test, program: &str) -> Vec<String> {
    let names = t
        .run(&mut Command::new(t.compile(program, Link::Dynamic)), b"")
        .expect_success();
    assert!(!names.is_empty(), "{program} has no cases");
    names.lines().map(str::to_owned).collect()
}

/// Gives the shared guest swap on a RAM disk and a few huge pages, unless it has them.
pub fn add_swap_and_huge_pages(t: &Test) {
    let module = t
        .dist()
        .with_file_name(Path::new("test-files"))
        .join("brd.ko");
    std::fs::copy(&module, t.dir().join("brd.ko")).expect("`cargo xtask build` leaves brd.ko");
    t.sh(
        "[ -e /dev/ram0 ] || { insmod brd.ko rd_nr=1 rd_size=262144 && mkswap /dev/ram0 && \
        swapon /dev/ram0 && echo 4 >/proc/sys/vm/nr_hugepages; }",
    )
    .expect_success();
}

/// Makes a cgroup, and returns a script that moves its shell there.
pub fn limit_memory(t: &Test, name: &str, memory: &str, swap: &str) -> String {
    t.sh(format!(
        "cd /sys/fs/cgroup && echo +memory >cgroup.subtree_control && mkdir -p {name} && \
        echo {memory} >{name}/memory.max && echo {swap} >{name}/memory.swap.max"
    ))
    .expect_success();
    format!("echo $$ >/sys/fs/cgroup/{name}/cgroup.procs")
}
