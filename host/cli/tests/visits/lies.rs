//! `vmpl run --on` with a worker that dies, stalls, or reports what no kernel would.

use std::fs;
use std::time::Instant;

use vmpl_abi::device::{ACTION_ALLOW, ACTION_RETURN, Event};
use vmpl_outside::{Ending, Errno, FileOp, Question, Reply, Report, Request, Used};
use vmpl_remote::SILENCE_LIMIT;
use zerocopy::{FromZeros, IntoBytes};

use crate::user::User;
use crate::worker::{Kernel, STDOUT, Worker};

const EVENT: Request = Request::Report(Report::Event);

/// Reports `event`, and answers questions until there are no more.
fn disclose(kernel: &mut Kernel, event: &Event, mut answer: impl FnMut(Question) -> Vec<u8>) {
    let mut reply = kernel.call(EVENT, event.as_bytes()).0;
    while let Ok(Reply::Question(question)) = reply {
        reply = kernel
            .call(Request::Report(Report::Answer), &answer(question))
            .0;
    }
}

fn execve(action: u16) -> Event {
    Event {
        action,
        number: libc::SYS_execve as u32,
        tid: std::process::id(),
        args: [4096, 0, 0, 0, 0, 0],
        ..Event::new_zeroed()
    }
}

#[test]
fn what_a_worker_wrote_before_it_died_is_kept() {
    let user = User::new();
    let worker = Worker::start(&user, 0);
    let (client, mut kernel) = (worker.client(&user, "-- true"), worker.next_job());
    kernel.write("out", "file").unwrap();
    kernel.write_to(STDOUT, "stream");
    kernel.call(Request::Poll, &[]).0.unwrap();
    drop(kernel);
    let ran = client.finish().exits(125);
    assert!(
        ran.err()
            .contains(&format!("the job on {} failed: the ", worker.address))
    );
    assert_eq!(ran.out(), "stream");
    assert_eq!(fs::read(user.path("out")).unwrap(), b"file");
}

#[test]
fn a_worker_that_stalls_in_the_middle_of_a_report_is_given_up() {
    let user = User::new();
    let worker = Worker::start(&user, 0);
    let (client, mut kernel) = (worker.client(&user, "--trace -- true"), worker.next_job());
    let reply = kernel.call(EVENT, execve(ACTION_ALLOW).as_bytes()).0;
    assert!(matches!(reply, Ok(Reply::Question(_))));
    let start = Instant::now();
    kernel.stall();
    assert!(client.finish().exits(125).err().contains("has stalled"));
    assert!(start.elapsed() < 2 * SILENCE_LIMIT);
}

#[test]
fn a_lost_write_and_an_ending_of_a_bundle_never_give_0() {
    let user = User::new();
    let worker = Worker::start(&user, 0);
    for (ending, reason) in [
        (Ending::Exited(0), "was lost"),
        (Ending::NeverRead(0), "broke the protocol"),
        (Ending::Signaled(0), "broke the protocol"),
    ] {
        let (client, mut kernel) = (
            worker.client(&user, "-- true >/dev/full"),
            worker.next_job(),
        );
        kernel.write_to(STDOUT, "text");
        kernel.end(ending);
        assert!(client.finish().exits(125).err().contains(reason));
    }
}

#[test]
fn the_time_limit_holds_for_a_worker_that_stops_us() {
    let user = User::new();
    user.write("p.toml", "version = 1\n[limits]\nwall_time = '1s'");
    let worker = Worker::start(&user, 0);
    let (client, mut kernel) = (worker.client(&user, "-p p.toml -- true"), worker.next_job());
    kernel.post(Request::Suspend(libc::SIGSTOP as u8), &[]);
    client.finish().exits(124);
}

#[test]
fn the_supervisor_reads_nothing_of_this_machine_on_a_workers_word() {
    let (user, elsewhere) = (User::new(), tempfile::tempdir().unwrap());
    fs::write(elsewhere.path().join("script"), "#!/private-word\n").unwrap();
    std::os::unix::fs::symlink(elsewhere.path(), user.path("way")).unwrap();
    user.write("script", "#!/shared-word\n");
    user.write("p.toml", "version = 1\n[files]");
    let worker = Worker::start(&user, 0);
    let client = worker.client(&user, "-p p.toml --audit --log log -- true");
    let mut kernel = worker.next_job();
    let scripts = [
        elsewhere.path().join("script"),
        user.path("way/script"),
        user.path("script"),
    ];
    for script in scripts {
        let answer = |question| match question {
            Question::Memory { len, .. } => {
                let mut bytes = script.as_os_str().as_encoded_bytes().to_vec();
                bytes.resize(len, 0);
                bytes
            }
            _ => b"/".into(),
        };
        disclose(&mut kernel, &execve(ACTION_ALLOW), answer);
        disclose(&mut kernel, &execve(ACTION_RETURN), answer);
    }
    kernel.end(Ending::Exited(0));
    let said = client.finish().exits(0).err() + &fs::read_to_string(user.path("log")).unwrap();
    let own = std::env::current_exe().unwrap();
    assert!(said.contains("shared-word"), "{said}");
    assert!(
        !said.contains("private-word") && !said.contains(own.to_str().unwrap()),
        "{said}"
    );
}

#[test]
fn no_report_hangs_the_supervisor_or_drives_the_terminal() {
    const NASTY: &[u8] = b"/\x1b[2J\nvmpl: forged\xff/../x";
    let user = User::new();
    user.write("p.toml", "version = 1\n[syscalls]\n[files]\n[net]");
    let worker = Worker::start(&user, 0);
    for mode in ["", "--audit"] {
        let options = "-p p.toml --log log --report report --trace=trace --timeout 100";
        let client = worker.client(&user, &format!("{options} {mode} -- true"));
        let (mut kernel, mut state) = (worker.next_job(), 1u64);
        let mut next = move || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            [state >> 61, state >> 55, state.rotate_left(32), u64::MAX][(state >> 40) as usize % 4]
        };
        for round in 0..4000 {
            let event = Event {
                action: next() as u16 % 10,
                number: if round % 2 == 0 {
                    round / 2 % 470
                } else {
                    next() as u32
                },
                errno: next() as u16,
                tid: next() as u32,
                rule: next() as u32,
                count: next() as u32,
                args: [(); 6].map(|()| next()),
                result: next(),
                ip: next(),
                ..Event::new_zeroed()
            };
            let refused = Report::Refused {
                tid: event.tid,
                call: event.number,
                used: Used::File(FileOp::Create, &NASTY[round as usize % 3..]),
                errno: Errno(libc::EACCES as u16),
            };
            match next() % 16 {
                // Each leaves a question open, or answers none.
                1 => drop(kernel.call(EVENT, event.as_bytes())),
                2 => drop(kernel.call(EVENT, NASTY)),
                3 => kernel.post(Request::Report(Report::Answer), NASTY),
                4 => kernel.post(Request::Report(refused), &[]),
                5 => kernel.post(EVENT, event.as_bytes()),
                _ => disclose(&mut kernel, &event, |question| match question {
                    Question::Memory { len, .. } => {
                        Vec::from_iter(NASTY.iter().chain(&[0]).copied().cycle().take(len))
                    }
                    _ => NASTY.into(),
                }),
            }
        }
        kernel.end(Ending::Exited(3));
        let mut said = client.finish().exits(3).err();
        for name in ["log", "report", "trace"] {
            said += &fs::read_to_string(user.path(name)).unwrap();
        }
        assert!(
            said.contains("forged") && !said.contains('\x1b') && !said.contains("\nvmpl: forged")
        );
    }
}
