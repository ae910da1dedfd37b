//! The planner's random source.

use howdah_planner::model::random::Random;
use rand::distr::{Alphanumeric, SampleString};

pub struct SystemRandom;

impl Random for SystemRandom {
    fn number(&self) -> u64 {
        rand::random()
    }

    fn password(&self) -> String {
        Alphanumeric.sample_string(&mut rand::rng(), 32)
    }

    fn key(&self) -> Result<rcgen::KeyPair, rcgen::Error> {
        rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
    }
}
