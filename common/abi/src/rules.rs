//! What the module refuses to a sandbox because Landlock cannot.
//!
//! The requests go to any descriptor of `/dev/vmpl`, and fail with ESRCH if the ticket names no
//! live sandbox. They hold for all of its tasks, and cannot be taken back.

use crate::device::{IN, Ticket, ioctl};

shared! {
    pub const IOC_ADD_RULE: u32 = ioctl::<Rule>(IN, 16);
    pub const IOC_RESTRICT: u32 = ioctl::<Restrict>(IN, 17);
    /// ENOSPC after `MAX_PEER_RULES`.
    pub const IOC_ADD_PEER_RULE: u32 = ioctl::<PeerRule>(IN, 18);

    /// Attributes may change here and beneath, as far as `RESTRICT_ATTRIBUTES` is concerned, and
    /// anything else as far as `RESTRICT_FILES` is.
    pub const RULE_WRITABLE: u32 = 1 << 0;
    /// The same for `RESTRICT_IMAGE_ATTRIBUTES`.
    pub const RULE_IMAGE_WRITABLE: u32 = 1 << 1;
    /// Nothing may change here or beneath: EROFS.
    pub const RULE_READ_ONLY: u32 = 1 << 2;
    /// It may not be moved, removed or replaced: EBUSY, as for a mount point.
    pub const RULE_PINNED: u32 = 1 << 3;
    /// With a name: `RULE_READ_ONLY` is for that name at any depth beneath the directory.
    pub const RULE_ANY_DEPTH: u32 = 1 << 4;
    /// No directory moves into or out of this one: EXDEV, on which `mv` copies.
    pub const RULE_ENCLOSED: u32 = 1 << 5;
    /// Files may be opened here and beneath, as far as `RESTRICT_FILES` is concerned.
    pub const RULE_READABLE: u32 = 1 << 6;
    pub const RULE_IMAGE_READABLE: u32 = 1 << 7;
    /// The same for executing them.
    pub const RULE_EXECUTABLE: u32 = 1 << 8;
    pub const RULE_IMAGE_EXECUTABLE: u32 = 1 << 9;
    /// Nothing may be opened, changed or connected to, here or beneath: EACCES.
    pub const RULE_DENIED: u32 = 1 << 10;
    /// With a name: its last byte stands for any ending.
    pub const RULE_ANY_ENDING: u32 = 1 << 11;

    /// A file's mode, owner, times, extended attributes and flags change only under
    /// `RULE_WRITABLE`: EACCES.
    pub const RESTRICT_ATTRIBUTES: u32 = RULE_WRITABLE;
    /// The same for the image's policy, since both policies must allow.
    pub const RESTRICT_IMAGE_ATTRIBUTES: u32 = RULE_IMAGE_WRITABLE;
    /// A new UDP socket serves for ioctls alone: EACCES.
    pub const RESTRICT_UDP: u32 = 1 << 2;
    /// A routing socket may only ask: EPERM.
    pub const RESTRICT_ROUTING: u32 = 1 << 3;
    /// A TCP socket must be bound before it listens: EACCES.
    pub const RESTRICT_UNBOUND_LISTEN: u32 = 1 << 4;
    /// A named Unix socket is in reach only if the sandbox made it: EACCES.
    pub const RESTRICT_NAMED_SOCKETS: u32 = 1 << 5;
    /// TCP and new UDP sockets reach only what a [`PeerRule`] of this layer allows: EACCES.
    pub const RESTRICT_PEERS: u32 = 1 << 6;
    /// The same for the image's policy, since both policies must allow.
    pub const RESTRICT_IMAGE_PEERS: u32 = 1 << 7;
    /// Each use of a file takes `RULE_READABLE`, `RULE_WRITABLE` or `RULE_EXECUTABLE`: EACCES.
    pub const RESTRICT_FILES: u32 = 1 << 8;
    /// The same with the image's kinds of rule.
    pub const RESTRICT_IMAGE_FILES: u32 = 1 << 9;

    /// Connecting to these ports of this network.
    pub const PEER_TCP: u8 = 0;
    /// Sending to them.
    pub const PEER_UDP: u8 = 1;
    /// Binding these ports, and answering from them the last `MAX_SENDERS` who have sent there.
    pub const PEER_UDP_BIND: u8 = 2;
    /// For every layer: UDP for port 53 of this address goes to `first_port` on loopback instead.
    pub const PEER_NAME_SERVER: u8 = 3;

    pub const MAX_PEER_RULES: u32 = 16 << 10;
    pub const MAX_SENDERS: u32 = 1024;

    ---

    /// It ends where another file system is mounted.
    pub struct Rule as "vmpl_rule" {
        pub ticket: Ticket,
        /// Zero, or the address of a C string. With that, the rule is for whatever has that name in
        /// the directory `fd`, now or later. It may be several names, with one slash between each two.
        pub name: u64,
        /// It may have `O_PATH`.
        pub fd: u32,
        /// `RULE_*` bits.
        pub kinds: u32,
    }

    pub struct PeerRule as "vmpl_peer_rule" {
        pub ticket: Ticket,
        /// One of IPv4 is mapped into IPv6, and its prefix is 96 longer. No shorter prefix holds it.
        pub address: [u8; 16],
        pub first_port: u16,
        pub last_port: u16,
        pub prefix: u8,
        /// A `PEER_*` value.
        pub kind: u8,
        /// `RESTRICT_PEERS` or `RESTRICT_IMAGE_PEERS`.
        pub layer: u16,
    }

    pub struct Restrict as "vmpl_restrict" {
        pub ticket: Ticket,
        /// `RESTRICT_*` bits.
        pub flags: u32,
        pub reserved: u32,
    }
}
