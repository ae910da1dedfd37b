//! Objects that are written again and again. Where a bucket allows no overwriting, or would pile up versions of one,
//! later ones get names of their own.

use std::time::Duration;

use serde::Serialize;
use tokio::sync::Mutex;

use crate::line::Written;
use crate::{Error, Line, Result};

impl Line {
    /// `own` is a name that only these contents would get.
    pub(crate) async fn rewrite(
        &self,
        written: &Mutex<Written>,
        usual: String,
        own: String,
        body: &impl Serialize,
    ) -> Result<()> {
        let mut written = written.lock().await;
        let mut object = written.choose(&usual, &own, self.store().is_versioned()).to_owned();
        match self.write(&object, body, Duration::ZERO).await {
            Err(Error::Refused(_) | Error::Locked(_)) if object != own => {
                self.write(&own, body, Duration::ZERO).await?;
                (object, written.is_write_once) = (own, true);
            }
            outcome => outcome?,
        }
        written.note(usual, object);
        Ok(())
    }
}

/// The newer of two readings by `key`. One that is damaged does not hide the other.
pub(crate) fn newer<T, K: Ord>(
    usual: Result<Option<T>>,
    later: Result<Option<T>>,
    key: impl Fn(&T) -> K,
) -> Result<Option<T>> {
    match (usual, later) {
        (Ok(usual), Ok(later)) => Ok(usual.into_iter().chain(later).max_by_key(key)),
        (Err(Error::Damaged { .. }), other) | (other, Err(Error::Damaged { .. })) => other,
        (Err(error), _) | (_, Err(error)) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_versioned_bucket_gets_a_new_object_now_and_then() {
        for (is_versioned, expected) in [(false, vec!["usual"]), (true, vec!["usual", "100", "200"])] {
            let (mut written, mut objects) = (Written::default(), Vec::new());
            for count in 0..250 {
                let object = written.choose("usual", &count.to_string(), is_versioned).to_owned();
                written.note("usual".to_owned(), object.clone());
                objects.push(object);
            }
            objects.dedup();
            assert_eq!(objects, expected);
        }
    }
}
