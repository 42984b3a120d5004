//! `vmpl-test-liar LIE SEED PROGRAM [ARGUMENT…]` runs a program in an enclave, as a server that lies.
//!
//! The seed chooses the moment. It prints how the enclave ended on standard error.

use std::env;
use std::io::{self, stderr, stdin, stdout};
use std::os::fd::AsFd;

use vmpl_device::Device;
use vmpl_outside::ring::{Reader, Writer};
use vmpl_outside::{
    Errno, Event, Garbled, HandleId, MAX_PAYLOAD, News, Question, Recipient, Reply, Report, Sender,
    Time, ToKernel,
};
use vmpl_server::{Server, Supervisor};
use vmpl_shared::Bytes;

struct Nobody;

impl Supervisor for Nobody {
    fn report(&mut self, _: Report, _: Vec<u8>, _: bool) -> Option<Question> {
        None
    }
}

struct Liar {
    honest: Writer<'static>,
    ring: &'static Bytes,
    lie: String,
    seed: u64,
    /// How many files have been opened. It lies once that is more than the seed.
    opened: u64,
}

fn encode(message: &ToKernel) -> Vec<u8> {
    postcard::to_stdvec(message).unwrap()
}

impl Liar {
    /// What to send in place of the reply that has opened `handle`, each with its payload's length.
    fn forge(&mut self, truth: ToKernel, len: usize) -> Vec<(Vec<u8>, usize)> {
        let ToKernel::Reply {
            call,
            result: Ok(Reply::Opened(handle, mut attributes)),
            ..
        } = truth
        else {
            return vec![(encode(&truth), len)];
        };
        let mut header = encode(&truth);
        self.opened += 1;
        let reply = |call, result| {
            vec![(
                encode(&ToKernel::Reply {
                    call,
                    result,
                    has_changed: false,
                }),
                0,
            )]
        };
        let opened = |handle, attributes| reply(call, Ok(Reply::Opened(handle, attributes)));
        let event = |event| vec![(encode(&ToKernel::Event(event)), 0), (encode(&truth), len)];
        match self.lie.as_str() {
            _ if self.opened <= self.seed % 16 => vec![(header, len)],
            "none" => vec![(header, len)],
            "replay" => vec![(header.clone(), len), (header, 0)],
            "old-reply" => reply(call - 1, Ok(Reply::Done)),
            "wrong-kind" => reply(call, Ok(Reply::Number(0))),
            "restart-code" => reply(call, Err(Errno(512))),
            "overlong" => vec![(header, MAX_PAYLOAD)],
            "same-handle" => opened(HandleId(handle.0 - 1), attributes),
            "negative-size" => {
                attributes.size = u64::MAX;
                opened(handle, attributes)
            }
            "unknown-handle" => event(Event::Handle(HandleId(u64::MAX), News::End)),
            "oversent" => event(Event::Handle(HandleId(2), News::Sent(1 << 30))),
            "fault-from-terminal" => event(Event::Signal {
                number: libc::SIGSEGV as u8,
                to: Recipient::Foreground,
            }),
            "old-date" => event(Event::Date(Time::default())),
            "nonsense" => vec![(vec![0xff; 16], 0)],
            "beyond-the-ring" => {
                self.ring.write(&u32::MAX.to_le_bytes());
                Vec::new()
            }
            "flipped-bit" => {
                let bit = self.seed.wrapping_mul(0x9e37_79b9) + self.opened * 37;
                let bit = bit as usize % (8 * header.len());
                header[bit / 8] ^= 1 << (bit % 8);
                vec![(header, len)]
            }
            other => panic!("no such lie: {other}"),
        }
    }
}

impl Sender for Liar {
    fn reserve(&mut self, len: usize) -> Result<Option<&Bytes>, Garbled> {
        self.honest.reserve(len)
    }

    fn send(&mut self, header: &[u8], len: usize) {
        let mut messages = self.forge(postcard::from_bytes(header).unwrap(), len);
        let payload = self.honest.reserve(len).unwrap().unwrap().to_vec();
        for (header, len) in messages.drain(..) {
            let room = self.honest.reserve(len).unwrap().expect("there is room");
            room.write(&payload[..len.min(payload.len())]);
            self.honest.send(&header, len);
        }
    }
}

fn main() -> io::Result<()> {
    let mut arguments = env::args().skip(1);
    let (lie, seed) = (arguments.next().unwrap(), arguments.next().unwrap());
    let mut launch = vmpl_enclave::describe_process()?;
    launch.arguments = arguments.map(String::into_bytes).collect();
    launch.program = launch.arguments[0].clone();
    launch.mounts = vmpl_enclave::private_exceptions([".".into()].into_iter())?;
    launch.policy.filter = vmpl_policy::Policy::built_in().compile();

    let enclave = Device::open().unwrap().open_enclave().unwrap().start()?;
    let [requests, ring] = enclave.rings;
    let liar = Liar {
        honest: Writer::new(ring),
        ring,
        lie,
        seed: seed.parse().unwrap(),
        opened: 0,
    };
    let streams = [stdin().as_fd(), stdout().as_fd(), stderr().as_fd()]
        .map(|it| it.try_clone_to_owned().unwrap());
    let (sender, receiver) = (Box::new(liar), Box::new(Reader::new(requests)));
    let streams = (0..).zip(streams).collect();
    let server = Server::new(sender, receiver, launch, streams, Box::new(Nobody))?;
    let Err(error) = vmpl_enclave::carry(enclave, server, Default::default(), |conclusion| {
        eprintln!("{conclusion:?}");
        0
    });
    Err(error)
}
