//! Carries frames between the guest's card and the user-mode network.

use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result};

use super::frame::Frame;
use super::routes::Routes;
use super::rules::{self, Opening};
use super::{Advice, Options};

/// The size of QEMU's own buffer.
const MAX_FRAME: usize = 68 << 10;

/// Its threads end when QEMU does.
#[derive(Clone, Default)]
pub struct Relay {
    advice: Arc<Mutex<Advice>>,
}

impl Relay {
    /// Returns QEMU's sockets too, for [`super::arguments`].
    pub fn start(options: &Options) -> Result<(Self, Vec<UnixStream>)> {
        if !options.is_on() {
            return Ok(Default::default());
        }
        let routes = Routes::open().context("cannot learn this host's addresses, for --net")?;
        let (guest, far_guest) = UnixStream::pair()?;
        let (outside, far_outside) = UnixStream::pair()?;
        let (from_guest, from_outside) = (guest.try_clone()?, outside.try_clone()?);
        let guest = Arc::new(Mutex::new(guest));
        let advice = Arc::default();
        let filter = Filter {
            openings: options.net_open.clone(),
            routes,
            guest: Arc::clone(&guest),
            outside,
            advice: Arc::clone(&advice),
        };
        thread::spawn(move || each_frame(&from_guest, |frame| filter.judge(frame)));
        thread::spawn(move || each_frame(&from_outside, |frame| send(&lock(&guest), frame)));
        Ok((Self { advice }, vec![far_guest, far_outside]))
    }

    /// Lines for the user about what was refused since the last call.
    pub fn take_advice(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.advice).0)
    }
}

struct Filter {
    openings: Vec<Opening>,
    routes: Routes,
    /// Both threads write to it.
    guest: Arc<Mutex<UnixStream>>,
    outside: UnixStream,
    advice: Arc<Mutex<Advice>>,
}

impl Filter {
    fn judge(&self, frame: &[u8]) -> io::Result<()> {
        let packet = match Frame::parse(frame) {
            None => return Ok(()),
            Some(Frame::Arp) => return send(&self.outside, frame),
            Some(Frame::Ip(packet)) => packet,
        };
        let (address, service) = (packet.destination(), packet.service);
        let is_hosts = |address| self.routes.is_hosts(address);
        let Err(closed) = rules::check(&self.openings, address, service, is_hosts) else {
            return send(&self.outside, frame);
        };
        // Before the answer, on which the guest may end.
        if let Some(line) = closed.advice(address, service) {
            lock(&self.advice).note(line);
        }
        let refusal = packet.refusal();
        refusal.map_or(Ok(()), |frame| send(&lock(&self.guest), &frame))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// On QEMU's sockets, each frame follows its size.
fn send(mut socket: &UnixStream, frame: &[u8]) -> io::Result<()> {
    socket.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
}

fn receive(source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut size = [0; 4];
    source.read_exact(&mut size)?;
    let size @ ..=MAX_FRAME = u32::from_be_bytes(size) as usize else {
        return Err(io::ErrorKind::InvalidData.into());
    };
    let mut frame = vec![0; size];
    source.read_exact(&mut frame)?;
    Ok(frame)
}

/// Hangs up at the first error, which QEMU shows to the guest as a pulled cable.
fn each_frame(socket: &UnixStream, handle: impl Fn(&[u8]) -> io::Result<()>) {
    let mut source = BufReader::with_capacity(MAX_FRAME, socket);
    while receive(&mut source).and_then(|it| handle(&it)).is_ok() {}
    let _ = socket.shutdown(Shutdown::Both);
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::super::frame::tests::datagram;
    use super::*;
    use vmpl_wire::slirp::{GATEWAY, RESOLVER};

    /// Both ends are this test's, and there is no network behind them.
    #[test]
    fn only_allowed_frames_come_out_and_the_advice_stays_short() {
        let options = Options {
            net: true,
            ..Options::default()
        };
        let (relay, sockets) = Relay::start(&options).unwrap();
        let [mut guest, mut outside] = sockets.try_into().unwrap();
        for port in [1, 1, 2, 3, 4, 5, 6, 7] {
            send(&guest, &datagram(GATEWAY, port)).unwrap();
            receive(&mut guest).unwrap();
        }
        let query = datagram(RESOLVER, 53);
        for frame in [&datagram(Ipv4Addr::BROADCAST, 53), &query[..20], &query] {
            send(&guest, frame).unwrap();
        }
        assert_eq!(receive(&mut outside).unwrap(), query);
        send(&outside, b"an answer").unwrap();
        assert_eq!(receive(&mut guest).unwrap(), b"an answer");

        let advice = relay.take_advice();
        assert!(advice[1].ends_with("--net-open 2"), "{advice:?}");
        assert_eq!(
            advice[5..],
            ["kept the guest from more addresses and ports than these"]
        );

        guest.write_all(&u32::MAX.to_be_bytes()).unwrap();
        assert_eq!(guest.read(&mut [0]).unwrap(), 0);
    }
}
