//! Reads a fuzzer's input as a series of choices. After its end, each is the first.

pub struct Choices<'a>(pub &'a [u8]);

/// Where sums overflow, and where limits lie.
#[rustfmt::skip]
const EDGES: [u64; 16] = [
    0, 255, 4096, 1 << 16, 1 << 21, 1_000_000_000, 1 << 31, 1 << 32, 1 << 40,
    (1 << 47) - 4096, 1 << 47, 1 << 62, (1 << 63) - 4096, 1 << 63, 0xffff_8000_0000_0000, !4095,
];

impl<'a> Choices<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, limit: u8) -> u64 {
        (self.byte() % limit).into()
    }

    pub fn pick<T: Copy>(&mut self, from: &[T]) -> T {
        from[usize::from(self.byte()) % from.len()]
    }

    /// At most `len`.
    pub fn bytes(&mut self, len: usize) -> &'a [u8] {
        self.0.split_off(..len.min(self.0.len())).unwrap()
    }

    /// Most often a small one, or one at an edge.
    pub fn number(&mut self) -> u64 {
        match self.below(8) {
            0 => 0,
            1 | 2 => self.below(8),
            3 => self.byte().into(),
            4 => 1 << self.below(64),
            5 => self.pick(&EDGES),
            6 => self.pick(&EDGES).wrapping_sub(1 + self.below(2)),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }
}
