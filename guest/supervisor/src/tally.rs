//! Counts incidents by kind, in bounded memory.

use std::collections::BTreeMap;

/// A program can make up names without end. When there are more, the older half is forgotten.
const MAX_KINDS: usize = 4096;

pub struct Kind<V> {
    pub value: V,
    pub count: u64,
    /// Rises with the time at which it last happened.
    pub last: u64,
}

pub struct Tally<K, V> {
    pub kinds: BTreeMap<K, Kind<V>>,
    /// With those that are forgotten.
    pub total: u64,
}

impl<K, V> Default for Tally<K, V> {
    fn default() -> Self {
        let kinds = BTreeMap::new();
        Self { kinds, total: 0 }
    }
}

impl<K: Ord, V> Tally<K, V> {
    /// Returns the kind's value, and whether it is `new`.
    pub fn add(&mut self, key: K, count: u32, new: impl FnOnce() -> V) -> (&mut V, bool) {
        if self.kinds.len() >= MAX_KINDS {
            let middle = self.latest()[MAX_KINDS / 2].1.last;
            self.kinds.retain(|_, kind| kind.last > middle);
        }
        let kind = self.kinds.entry(key).or_insert_with(|| Kind {
            value: new(),
            count: 0,
            last: 0,
        });
        let is_new = kind.count == 0;
        self.total += u64::from(count);
        (kind.count, kind.last) = (kind.count + u64::from(count), self.total);
        (&mut kind.value, is_new)
    }

    /// The latest first, since that is what a program may have died of.
    pub fn latest(&self) -> Vec<(&K, &Kind<V>)> {
        let mut kinds = Vec::from_iter(&self.kinds);
        kinds.sort_by_key(|(_, kind)| std::cmp::Reverse(kind.last));
        kinds
    }
}
