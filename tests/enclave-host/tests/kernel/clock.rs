//! The host's clock may stall or run backwards, and Linux may lie about the date.

use vmpl_outside::Time;

use crate::prelude::*;

const SECOND: i64 = 1_000_000_000;

fn now(enclave: &mut Enclave, clock: u32) -> i64 {
    let into = enclave.put(&[0i64; 2]);
    enclave.call(clock_gettime, &[clock.into(), into]).unwrap();
    let [seconds, nanoseconds] = enclave.get::<[i64; 2]>(into);
    seconds * SECOND + nanoseconds
}

#[test]
fn no_clock_goes_back_when_the_hosts_does() {
    for clock in [
        CLOCK_MONOTONIC,
        CLOCK_BOOTTIME,
        CLOCK_REALTIME,
        CLOCK_PROCESS_CPUTIME_ID,
    ] {
        let mut enclave = Setup::default().start();
        let mut last = now(&mut enclave, clock);
        for jump in [
            SECOND,
            -5 * SECOND,
            0,
            SECOND,
            i64::MIN,
            i64::MAX,
            -1,
            i64::MIN,
        ] {
            enclave.pass(jump);
            let reading = now(&mut enclave, clock);
            assert!(reading >= last, "clock {clock}, after {jump}");
            last = reading;
        }
    }
}

#[test]
fn a_date_from_linux_moves_only_the_date_and_only_forwards() {
    let mut enclave = Setup::default().start();
    let [date, uptime] = [CLOCK_REALTIME, CLOCK_MONOTONIC].map(|it| now(&mut enclave, it));
    let later = date / SECOND + 1000;
    for seconds in [later, 1] {
        let nanoseconds = 0;
        let event = Event::Date(Time {
            seconds,
            nanoseconds,
        });
        enclave.outside().to_kernel.push(Packet::event(event));
        enclave.tick();
        assert_eq!(now(&mut enclave, CLOCK_REALTIME) / SECOND, later);
        assert!(now(&mut enclave, CLOCK_MONOTONIC) < uptime + SECOND);
    }
}

#[test]
fn no_sleep_or_timeout_ends_early() {
    for call in [
        nanosleep,
        futex,
        poll,
        select,
        epoll_wait,
        rt_sigtimedwait,
        read,
    ] {
        let mut enclave = Setup::default().start();
        let start = now(&mut enclave, CLOCK_MONOTONIC);
        let (second, zeros) = (enclave.put(&[1i64, 0]), enclave.put(&[0u64; 4]));
        let (arguments, result) = match call {
            nanosleep => (vec![second], Ok(0)),
            futex => (vec![zeros, 0, 0, second], Err(ETIMEDOUT)),
            poll => (vec![0, 0, 1000], Ok(0)),
            select => (vec![0, 0, 0, 0, second], Ok(0)),
            epoll_wait => {
                let fd = enclave.call(epoll_create1, &[]).unwrap();
                (vec![fd, zeros, 1, 1000], Ok(0))
            }
            rt_sigtimedwait => (vec![zeros, 0, second, 8], Err(EAGAIN)),
            _ => {
                let fd = enclave.call(timerfd_create, &[1]).unwrap();
                let once = enclave.put(&[0i64, 0, 1, 0]);
                enclave.call(timerfd_settime, &[fd, 0, once]).unwrap();
                (vec![fd, zeros, 8], Ok(8))
            }
        };
        assert!(matches!(
            enclave.enter(call, &arguments),
            Next::Idle(Some(_))
        ));
        // In all, a millisecond too little.
        for jump in [
            0,
            SECOND / 2,
            -9 * SECOND,
            9 * SECOND,
            SECOND / 2 - 1_000_000,
        ] {
            assert!(matches!(enclave.pass(jump), Next::Idle(Some(_))), "{call}");
        }
        assert_eq!(enclave.pass(2_000_000), Next::Run, "{call}");
        assert_eq!(enclave.result(), result, "{call}");
        assert!(now(&mut enclave, CLOCK_MONOTONIC) >= start + SECOND);
    }
}
