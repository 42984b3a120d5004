//! Address spaces, and the frames behind them.

use crate::prelude::*;

/// The rights of each of so many pages, as the kernel's own copies find them.
fn rights(enclave: &mut Enclave, start: u64, pages: u64) -> String {
    let of = |page| {
        let at = start + page * PAGE;
        let can_write = enclave.call(getcpu, &[at + 8]).is_ok();
        let can_read = enclave.call(access, &[at + 16]) != Err(EFAULT);
        let is_mapped = enclave.call(msync, &[at, PAGE]).is_ok();
        ['.', '-', 'r', 'w']
            [usize::from(is_mapped) + usize::from(can_read) + usize::from(can_write)]
    };
    (0..pages).map(of).collect()
}

/// Page `n` starts with the byte `n + 1`.
fn filled(enclave: &mut Enclave, pages: u64) -> u64 {
    let start = enclave.map(pages);
    for page in 0..pages {
        enclave
            .write(start + page * PAGE, &[page as u8 + 1])
            .unwrap();
    }
    start
}

#[test]
fn fork_copies_a_page_only_when_one_side_writes_it() {
    let mut enclave = Setup::default().start();
    let (start, before) = (filled(&mut enclave, 200), frames());
    let child = enclave.call(fork, &[]).unwrap();
    let forked = frames();
    assert!(forked - before < 16, "only tables are new");
    enclave.write(start, &[77]).unwrap();
    assert_eq!(frames(), forked + 1);

    enclave.switch_to(child);
    assert_eq!(enclave.result(), Ok(0));
    assert_eq!(enclave.get::<u8>(start), 1);
    enclave.write(start, &[88]).unwrap();
    assert_eq!(frames(), forked + 1, "the last user writes in place");
    // The kernel's own writes must copy too.
    enclave.call(uname, &[start + PAGE]).unwrap();
    assert_eq!(frames(), forked + 2);

    enclave.switch_to(Enclave::FIRST);
    assert_eq!(
        [start, start + PAGE].map(|it| enclave.get::<u8>(it)),
        [77, 2]
    );
}

#[test]
fn a_shared_mapping_stays_shared_after_fork() {
    let mut enclave = Setup::default().start();
    let flags = (MAP_SHARED | MAP_ANONYMOUS).into();
    let start = enclave.call(mmap, &[0, PAGE, 3, flags]).unwrap();
    let child = enclave.call(fork, &[]).unwrap();
    enclave.write(start, &[5]).unwrap();
    enclave.switch_to(child);
    assert_eq!(enclave.get::<u8>(start), 5);
}

#[test]
fn mprotect_changes_only_the_middle_of_an_area() {
    let mut enclave = Setup::default().start();
    let start = filled(&mut enclave, 5);
    enclave
        .call(mprotect, &[start + PAGE, 3 * PAGE, 1])
        .unwrap();
    enclave
        .call(mprotect, &[start + 2 * PAGE, PAGE, 0])
        .unwrap();
    assert_eq!(rights(&mut enclave, start, 5), "wr-rw");
    enclave
        .call(mprotect, &[start + 2 * PAGE, 2 * PAGE, 3])
        .unwrap();
    assert_eq!(rights(&mut enclave, start, 5), "wrwww");
    assert_eq!(enclave.get::<u8>(start + 2 * PAGE), 3);
    assert_eq!(enclave.write(start + PAGE, &[0]), None);
    assert_eq!(enclave.ending(), Some(Ending::Signaled(SIGSEGV as u8)));
}

#[test]
fn munmap_leaves_a_hole_and_frees_its_frames() {
    let mut enclave = Setup::default().start();
    let (start, before) = (filled(&mut enclave, 5), frames());
    enclave.call(munmap, &[start + PAGE, 2 * PAGE]).unwrap();
    assert_eq!(frames(), before - 2);
    assert_eq!(rights(&mut enclave, start, 5), "w..ww");
    assert_eq!(enclave.get::<u8>(start + 3 * PAGE), 4);
    assert_eq!(enclave.call(mprotect, &[start, 5 * PAGE, 3]), Err(ENOMEM));
    assert_eq!(enclave.read(start + PAGE, 1), None);
}

#[test]
fn mremap_moves_the_middle_of_an_area_with_its_contents() {
    let mut enclave = Setup::default().start();
    let start = filled(&mut enclave, 5);
    let mut grow = |flags| enclave.call(mremap, &[start + PAGE, 2 * PAGE, 3 * PAGE, flags]);
    assert_eq!(grow(0), Err(ENOMEM));
    let moved = grow(MREMAP_MAYMOVE.into()).unwrap();
    assert_eq!(rights(&mut enclave, start, 5), "w..ww");
    assert_eq!(
        [0, 1, 2].map(|it| enclave.get::<u8>(moved + it * PAGE)),
        [2, 3, 0]
    );
    assert_eq!(enclave.call(mremap, &[moved, 3 * PAGE, PAGE]), Ok(moved));
    assert_eq!(rights(&mut enclave, moved, 3), "w..");
}

#[test]
fn a_split_mapping_of_a_file_keeps_its_offsets() {
    let contents = Vec::from_iter((0..4 * PAGE).map(|it| (it / PAGE) as u8));
    let mut enclave = Setup::default().file("/out/file", &contents).start();
    let fd = enclave.open("file", O_RDONLY).unwrap();
    let start = enclave.call(mmap, &[0, 3 * PAGE, 1, 2, fd, PAGE]).unwrap();
    enclave.call(munmap, &[start, PAGE]).unwrap();
    enclave
        .call(mprotect, &[start + 2 * PAGE, PAGE, 3])
        .unwrap();
    assert_eq!(
        [1, 2].map(|it| enclave.get::<u8>(start + it * PAGE)),
        [2, 3]
    );
}

#[test]
fn a_child_that_is_reaped_has_given_back_every_frame() {
    let mut enclave = Setup::default().start();
    let (path, before) = (enclave.text("/program"), frames());
    let child = enclave.call(fork, &[]).unwrap();
    enclave.switch_to(child);
    filled(&mut enclave, 50);
    enclave.call(execve, &[path]).unwrap();
    filled(&mut enclave, 50);
    enclave.enter(exit_group, &[0]);
    assert_eq!(enclave.call(wait4, &[child]), Ok(child));
    assert_eq!(frames(), before);
}

#[test]
fn every_frame_is_back_after_the_last_process() {
    let before = frames();
    let mut enclave = Setup::default().start();
    filled(&mut enclave, 50);
    let fd = enclave.open("/tmp/file", O_CREAT | O_RDWR).unwrap();
    enclave.send(fd, &[1; 10_000]).unwrap();
    enclave.call(fork, &[]).unwrap();
    assert_eq!(enclave.enter(exit_group, &[3]), Next::Ended);
    assert_eq!(enclave.ending(), Some(Ending::Exited(3)));
    drop(enclave);
    assert_eq!(frames(), before);
}

#[test]
fn running_out_of_memory_ends_the_program_in_good_order() {
    let ways: [fn(&mut Enclave, u64, u64); _] = [
        |it, area, n| _ = it.write(area + n * PAGE, &[1]),
        |it, area, _| _ = it.enter(madvise, &[area, 1 << 30, MADV_POPULATE_WRITE.into()]),
        |it, area, _| _ = it.enter(write, &[2, area, 1 << 30]),
        |it, _, _| _ = it.enter(fork, &[]),
    ];
    for (way, take) in ways.into_iter().enumerate() {
        let mut setup = Setup::default();
        setup.memory = 4 << 20;
        let (before, mut enclave) = (frames(), setup.start());
        assert_eq!(enclave.open("/tmp/file", O_CREAT | O_RDWR), Ok(2));
        let area = enclave.map(1 << 18);
        for n in 0..2000 {
            if !enclave.is_over() {
                take(&mut enclave, area, n);
            }
            assert!(frames() - before < 1100, "way {way} goes over the limit");
        }
        assert_eq!(enclave.ending(), Some(Ending::OutOfMemory), "way {way}");
    }
}
