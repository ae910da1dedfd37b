//! Retention against a model in which one segment is written each hour.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::{Incarnation, Lineage, Lsn, Origin, Point, Timeline};

const HOURS_EACH: u64 = 40;

fn at(hour: u64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + 3600 * hour as i64).unwrap()
}

/// An incarnation that lives from hour `born`, and fails over half way. Timeline 2 is abandoned.
fn holding(random: &mut StdRng, born: u64) -> Holding {
    let (fork, end) = (born + HOURS_EACH / 2, born + HOURS_EACH);
    let lineage = Lineage::parse(Timeline(3), format!("1 {}", Segment(fork).start()).as_bytes()).unwrap();
    let point =
        |hour| Point { timeline: lineage.name_of(Segment(hour)).timeline, lsn: Lsn(Segment(hour).start().0 + 40) };
    let id: crate::IncarnationId = format!("born-{born}").parse().unwrap();
    let mut manifests: Vec<Manifest> = Vec::new();
    let rarity = random.random_range(2..40);
    for hour in (born..end - 3).filter(|_| random.random_ratio(1, rarity)).collect::<Vec<_>>() {
        let last = hour + random.random_range(0..3);
        let earlier: Vec<_> = manifests.iter().filter(|manifest| manifest.finished <= at(hour)).collect();
        manifests.push(Manifest {
            id: BackupId::new(at(hour)),
            incarnation: id.clone(),
            name: String::new(),
            instance: String::new(),
            parent: earlier.choose(random).filter(|_| random.random()).map(|parent| parent.id.clone()),
            started: at(hour),
            finished: at(last + 1),
            start: point(hour),
            end: if random.random_ratio(1, 12) { Point { timeline: Timeline(2), ..point(last) } } else { point(last) },
            data_bytes: 0,
            restored_bytes: 0,
            stored_bytes: 0,
            parts: 0,
            parts_digest: String::new(),
            backup_manifest_part: 0,
            recipients: vec![if random.random_ratio(1, 8) { "lost" } else { "held" }.to_owned()],
        });
    }
    manifests.retain(|_| !random.random_ratio(1, 15));
    manifests.sort_by_key(|manifest| manifest.end.lsn);
    let catalog = Catalog {
        incarnation: Incarnation {
            id,
            cluster: String::new(),
            system_id: 1,
            major: 18,
            created: at(born),
            origin: Origin::default(),
        },
        progress: None,
        wal: (born..end).filter(|_| !random.random_ratio(1, 40)).map(Segment).collect(),
        damaged_wal: Default::default(),
        lineage,
        manifests,
        broken: Default::default(),
        drafts: Vec::new(),
        keys: vec!["held".to_owned()],
        recipients: Vec::new(),
        wal_bytes: 0,
    };
    let draft = |_| {
        let begun = random.random_range(born..end);
        (BackupId::new(at(begun)), at(if random.random() { end } else { begun }))
    };
    Holding { catalog, drafts: (0..born % 3 + 1).map(draft).skip(1).collect() }
}

/// Whether this backup restores the end of `hour`, worked out without the catalogue's help.
fn restores(catalog: &Catalog, backup: &Manifest, hour: u64, with_lost_key: bool) -> bool {
    fn whole(catalog: &Catalog, backup: &Manifest, with_lost_key: bool) -> bool {
        let parent = |id: &BackupId| {
            catalog.manifests.iter().any(|manifest| manifest.id == *id && whole(catalog, manifest, with_lost_key))
        };
        (with_lost_key || backup.recipients == ["held"]) && backup.parent.as_ref().is_none_or(parent)
    }
    backup.finished <= at(hour + 1)
        && backup.end.timeline != Timeline(2)
        && whole(catalog, backup, with_lost_key)
        && (backup.start.lsn.segment().0..=hour).all(|number| catalog.wal.contains(Segment(number)))
}

fn apply(holding: &Holding, verdict: &Verdict) -> Holding {
    let mut after = holding.clone();
    after.catalog.manifests.retain(|manifest| !verdict.backups.contains(&manifest.id));
    after.catalog.wal =
        holding.catalog.wal.iter().filter(|segment| !verdict.everything && !verdict.removes(*segment)).collect();
    after.drafts.retain(|(id, _)| !verdict.drafts.contains(id));
    after
}

#[test]
fn retention_keeps_all_that_the_window_needs_and_little_else() {
    let (mut backups_removed, mut incarnations_removed, mut drafts_removed) = (0, 0, 0);
    for seed in 0..1500 {
        let random = &mut StdRng::seed_from_u64(seed);
        let count = random.random_range(1..4);
        let before: Vec<_> = (0..count).rev().map(|index| holding(random, 1 + index * HOURS_EACH)).collect();
        let now = 1 + count * HOURS_EACH;
        let cutoff = random.random_range(1..=now);
        let verdicts = decide(&before, &Choice::default(), at(cutoff), at(now));
        let after: Vec<_> = before.iter().zip(&verdicts).map(|(holding, verdict)| apply(holding, verdict)).collect();

        let newest =
            |descent: &[Holding]| descent.iter().find_map(|holding| holding.catalog.usable().next_back().cloned());
        assert_eq!(newest(&after), newest(&before), "seed {seed}");
        assert!(!verdicts[0].everything && verdicts.is_sorted_by_key(|verdict| verdict.everything), "seed {seed}");
        for ((before, after), verdict) in before.iter().zip(&after).zip(&verdicts) {
            let (old, new) = (&before.catalog, &after.catalog);
            for (hour, lost) in (cutoff..now).flat_map(|hour| [(hour, false), (hour, true)]) {
                let possible = |catalog: &Catalog| {
                    catalog.manifests.iter().any(|manifest| restores(catalog, manifest, hour, lost))
                };
                assert_eq!(possible(new), possible(old), "seed {seed}, hour {hour}");
            }
            // Wherever it is killed, no backup that is left has been harmed.
            for done in 0..=verdict.backups.len() {
                let part = apply(before, &Verdict { backups: verdict.backups[..done].to_vec(), ..Verdict::default() });
                assert!(
                    part.catalog.manifests.iter().all(|manifest| part.catalog.flaw(manifest) == old.flaw(manifest)),
                    "seed {seed}"
                );
            }
            assert!(new.manifests.iter().all(|manifest| new.flaw(manifest) == old.flaw(manifest)), "seed {seed}");
            if verdict.everything {
                continue;
            }
            for (id, written) in &before.drafts {
                assert_eq!(verdict.drafts.contains(id), *written <= at(now.saturating_sub(24)), "seed {seed}");
                if *written == at(now) {
                    let parent = old.usable().rfind(|manifest| manifest.finished <= id.begun());
                    assert!(parent.is_none_or(|parent| new.flaw(parent).is_none() && new.manifests.contains(parent)));
                    assert!(verdict.wal_before.is_none_or(|first| at(first.0) <= id.begun()), "seed {seed}");
                }
            }
            if before.drafts.is_empty() {
                let is_parent = |candidate: &Manifest| {
                    new.manifests.iter().any(|child| child.parent.as_ref() == Some(&candidate.id))
                };
                assert!(
                    new.usable().filter(|manifest| manifest.finished <= at(cutoff) && !is_parent(manifest)).count()
                        <= 1,
                    "seed {seed}"
                );
            }
        }
        assert!(
            decide(&after, &Choice::default(), at(cutoff), at(now)).iter().all(|verdict| verdict.backups.is_empty()),
            "seed {seed}"
        );
        backups_removed +=
            verdicts.iter().filter(|verdict| !verdict.everything).map(|verdict| verdict.backups.len()).sum::<usize>();
        drafts_removed +=
            verdicts.iter().filter(|verdict| !verdict.everything).map(|verdict| verdict.drafts.len()).sum::<usize>();
        incarnations_removed += verdicts.iter().filter(|verdict| verdict.everything).count();
    }
    assert!(backups_removed > 100 && incarnations_removed > 100 && drafts_removed > 100);
}

#[test]
fn what_a_tier_chooses_stays_whole_and_changes_nothing_else() {
    let mut tiered = 0;
    for seed in 0..1000 {
        let random = &mut StdRng::seed_from_u64(seed);
        let before: Vec<_> = (0..3).rev().map(|index| holding(random, 1 + index * HOURS_EACH)).collect();
        let ids: Vec<_> = before.iter().flat_map(|holding| holding.catalog.ids()).collect();
        let held = ids.choose(random).filter(|_| random.random()).map(ToString::to_string).into_iter().collect();
        let keep = Keep { periods: [(Period::Day, random.random_range(0..6))].into(), held };
        let (now, cutoff) = (at(1 + 3 * HOURS_EACH), at(random.random_range(HOURS_EACH..3 * HOURS_EACH)));
        let choose = |descent: &[Holding]| Choice::of(descent.iter().map(|holding| &holding.catalog), &keep);
        let choice = choose(&before);
        let (verdicts, plain) =
            (decide(&before, &choice, cutoff, now), decide(&before, &Choice::default(), cutoff, now));
        let after: Vec<_> = before.iter().zip(&verdicts).map(|(holding, verdict)| apply(holding, verdict)).collect();

        assert!(verdicts.is_sorted_by_key(|verdict| verdict.everything), "seed {seed}");
        for (index, (verdict, plain)) in verdicts.iter().zip(&plain).enumerate() {
            let (old, new) = (&before[index].catalog, &after[index].catalog);
            assert!(old.ids().all(|id| !choice.tiers.contains_key(id) || new.manifest(id).is_some()), "seed {seed}");
            assert!(new.manifests.iter().all(|manifest| new.flaw(manifest) == old.flaw(manifest)), "seed {seed}");
            assert!(
                verdict
                    .backups
                    .iter()
                    .chain(verdict.tiered.iter().filter(|id| old.manifest(id).is_some()))
                    .collect::<BTreeSet<_>>()
                    == plain.backups.iter().collect()
            );
            tiered += verdict.tiered.len();
        }
        assert_eq!(choose(&after).tiers, choice.tiers, "seed {seed}");
        assert!(decide(&after, &choice, cutoff, now).iter().all(|verdict| verdict.backups.is_empty()), "seed {seed}");
    }
    assert!(tiered > 500, "{tiered}");
}
