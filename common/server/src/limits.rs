//! What a worker can make the server hold. Without a [`View`](crate::View), the sandbox's own limits apply.

/// Open files and sockets: EMFILE. Each has a descriptor, and its file one more if it is locked.
pub const MAX_HANDLES: usize = 4096;
/// Directories that are partly listed, each with a descriptor and a buffer: EMFILE.
pub const MAX_LISTINGS: usize = 64;
/// The bytes of all the queues of sockets, pipes and terminals. The write that needs more fails with ENOBUFS.
pub const MAX_QUEUED: usize = 64 << 20;
/// Events that the worker has not read. More are a breach.
pub const MAX_EVENTS: usize = 1 << 16;
/// Pages of claimed files whose hashes are kept, which makes 4 GiB of them. A read of more fails with ENOMEM.
pub const MAX_CLAIMED_PAGES: usize = 1 << 20;
/// FIFOs that the worker has made. Further ones cannot be opened.
pub const MAX_FIFOS: usize = 1 << 16;
/// Further directories are not watched.
pub const MAX_WATCHES: usize = 8192;
/// File systems, and directories that are too large to send ahead. Either table is emptied when it is full.
pub const MAX_REMEMBERED: usize = 4096;
