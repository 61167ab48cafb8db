//! A Bloom filter of hashes that are already evenly spread. A look-up reads one word, and is wrong about once in 200.

const BITS_PER_HASH: u64 = 16;

pub struct Filter(Box<[u64]>);

impl Filter {
    pub fn bytes_for(hashes: u64) -> u64 {
        (hashes * BITS_PER_HASH).div_ceil(64).max(1) * 8
    }

    pub fn new(hashes: u64) -> Self {
        Self(vec![0; (Self::bytes_for(hashes) / 8) as usize].into())
    }

    pub fn insert(&mut self, hash: u64) {
        let (word, bits) = self.bits_of(hash);
        self.0[word] |= bits;
    }

    pub fn may_have(&self, hash: u64) -> bool {
        let (word, bits) = self.bits_of(hash);
        self.0[word] & bits == bits
    }

    fn bits_of(&self, hash: u64) -> (usize, u64) {
        let bits = (0..5).fold(0, |bits, index| bits | 1 << ((hash >> (6 * index)) % 64));
        (part_of(hash, self.0.len() as u64) as usize, bits)
    }
}

/// Which of so many equal ranges the hash is in. Its high bits decide.
pub fn part_of(hash: u64, parts: u64) -> u64 {
    ((u128::from(hash) * u128::from(parts)) >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_all_that_was_inserted_and_few_others() {
        let (mut filter, mut random) = (Filter::new(10_000), fastrand::Rng::with_seed(1));
        let hashes: Vec<_> = (0..20_000).map(|_| random.u64(..)).collect();
        hashes[..10_000].iter().for_each(|hash| filter.insert(*hash));
        assert!(hashes[..10_000].iter().all(|hash| filter.may_have(*hash)));
        assert!(hashes[10_000..].iter().filter(|hash| filter.may_have(**hash)).count() < 100);
    }
}
