//! Notices a volume that was reverted to a snapshot in place, and so has kept its claim.
//!
//! A storage system reverts only a volume whose pod has stopped. So each stop is counted on the volume and then on the
//! claim, and a volume that has fewer than its claim has gone back in time.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::volume::Volume;
use crate::{ControlPlane, Layout, files};

const FILE: &str = "stops.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stops {
    format: u32,
    count: u64,
}

fn count_on(volume: &Path) -> Result<u64> {
    let stops = files::read(&volume.join(FILE))?.and_then(|json| serde_json::from_slice::<Stops>(&json).ok());
    Ok(stops.map_or(0, |stops| stops.count))
}

/// Of the instance's volumes, the one that is furthest behind counts.
pub fn count(layout: &Layout) -> Result<u64> {
    layout.volumes().try_fold(u64::MAX, |least, volume| Ok(least.min(count_on(volume)?)))
}

pub fn save(layout: &Layout, count: u64) -> Result<()> {
    let json = serde_json::to_vec(&Stops { format: FORMAT, count })?;
    layout.volumes().try_for_each(|volume| files::replace_from_spare(&volume.join(FILE), &json))
}

pub async fn note(volume: &Volume, control: &dyn ControlPlane) -> Result<()> {
    let raise = |layout: &Layout| {
        let next = count(layout)?.saturating_add(1);
        save(layout, next).map(|()| next)
    };
    control.note_stops(volume.with(raise).await?).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed_and_either_volume_can_have_gone_back() {
        let [data, wal] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let layout = Layout { volume: data.path().into(), wal_volume: Some(wal.path().into()), ..Layout::default() };
        assert_eq!(count(&layout).unwrap(), 0);
        save(&layout, 3).unwrap();
        assert_eq!(count(&layout).unwrap(), 3);
        std::fs::write(wal.path().join(FILE), r#"{"format":1,"count":2}"#).unwrap();
        assert_eq!(count(&layout).unwrap(), 2);
    }
}
