//! The protocol's types as gRPC messages.

use std::net::IpAddr;

use anyhow::{Context, Result};
use howdah_proto as proto;
use howdah_quorum::{
    Address, Condition, Latency, Lsn, MemberId, Phase, Position, Record, Repair, Report, Returned, Source, Timeline,
};

pub fn record_text(report: &Report) -> String {
    report.record.as_ref().map(Record::to_json).unwrap_or_default()
}

pub fn phase(phase: Phase) -> proto::Phase {
    match phase {
        Phase::Waiting => proto::Phase::Waiting,
        Phase::Initializing => proto::Phase::Initializing,
        Phase::Cloning => proto::Phase::Cloning,
        Phase::Rewinding => proto::Phase::Rewinding,
        Phase::Detached => proto::Phase::Detached,
        Phase::Streaming => proto::Phase::Streaming,
        Phase::Opening => proto::Phase::Opening,
        Phase::Serving => proto::Phase::Serving,
        Phase::Blocked => proto::Phase::Blocked,
        Phase::Stopping => proto::Phase::Stopping,
    }
}

pub fn returned(report: &Report) -> Option<proto::Returned> {
    report.returned.map(|returned| proto::Returned { former_id: returned.former.map(|id| id.0) })
}

/// `last` is the record of the last report on the same stream.
pub fn encode(report: &Report, last: Option<&Record>) -> proto::Report {
    let same_record = report.record.as_ref() == last;
    let position = |at: &Position| proto::Position { timeline: at.timeline.0, lsn: at.lsn.0 };
    let condition = match report.condition {
        Condition::Down => proto::Condition::Down,
        Condition::Hung => proto::Condition::Hung,
        Condition::Up => proto::Condition::Up,
        Condition::Streaming => proto::Condition::Streaming,
        Condition::Failed => proto::Condition::Failed,
    };
    let need = match report.need {
        None => proto::Need::Unspecified,
        Some(Repair::Rewind) => proto::Need::Rewind,
        Some(Repair::Clone) => proto::Need::Clone,
    };
    let latency = match report.latency {
        None => proto::Latency::Unspecified,
        Some(Latency::Low) => proto::Latency::Low,
        Some(Latency::High) => proto::Latency::High,
        Some(Latency::Stalled) => proto::Latency::Stalled,
    };
    proto::Report {
        instance: report.instance.to_string(),
        address: report.address.to_string(),
        member_id: report.id.map(|id| id.0),
        record: if same_record { String::new() } else { record_text(report) },
        same_record,
        archived_lsn: None,
        returned: returned(report),
        condition: condition.into(),
        need: need.into(),
        stopping: report.stopping,
        has_room: report.has_room,
        latency: latency.into(),
        slot_copies: report.slot_copies,
        sees_primary: report.sees_primary,
        received_lsn: report.received.map(|lsn| lsn.0),
        disconnected_at: report.disconnected_at.as_ref().map(position),
        source: report.source.as_ref().map(|source| proto::Source {
            history: source.history.iter().map(position).collect(),
            flushed_lsn: source.flushed.0,
            slots: source.slots.iter().map(|id| id.0).collect(),
            checkpointed: source.checkpointed,
        }),
    }
}

pub fn decode(report: proto::Report, last: Option<Record>) -> Result<Report> {
    let position = |at: proto::Position| Position { timeline: Timeline(at.timeline), lsn: Lsn(at.lsn) };
    // The address goes into a connection string.
    let address: IpAddr = report.address.parse().context("a peer's address is not an IP address")?;
    Ok(Report {
        instance: report.instance.as_str().into(),
        address: Address(address.to_string()),
        id: report.member_id.map(MemberId),
        record: match report.record.as_str() {
            "" => {
                if report.same_record {
                    last
                } else {
                    None
                }
            }
            json => Some(Record::from_json(json)?),
        },
        condition: match report.condition() {
            proto::Condition::Down | proto::Condition::Unspecified => Condition::Down,
            proto::Condition::Hung => Condition::Hung,
            proto::Condition::Up => Condition::Up,
            proto::Condition::Streaming => Condition::Streaming,
            proto::Condition::Failed => Condition::Failed,
        },
        need: match report.need() {
            proto::Need::Unspecified => None,
            proto::Need::Rewind => Some(Repair::Rewind),
            proto::Need::Clone => Some(Repair::Clone),
        },
        stopping: report.stopping,
        has_room: report.has_room,
        latency: match report.latency() {
            proto::Latency::Unspecified => None,
            proto::Latency::Low => Some(Latency::Low),
            proto::Latency::High => Some(Latency::High),
            proto::Latency::Stalled => Some(Latency::Stalled),
        },
        slot_copies: report.slot_copies,
        sees_primary: report.sees_primary,
        returned: report.returned.map(|returned| Returned { former: returned.former_id.map(MemberId) }),
        received: report.received_lsn.map(Lsn),
        disconnected_at: report.disconnected_at.map(position),
        source: report.source.map(|source| Source {
            history: source.history.into_iter().map(position).collect(),
            flushed: Lsn(source.flushed_lsn),
            slots: source.slots.into_iter().map(MemberId).collect(),
            checkpointed: source.checkpointed,
        }),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report() -> Report {
        let at = |timeline, lsn| Position { timeline: Timeline(timeline), lsn: Lsn(lsn) };
        Report {
            instance: "a".into(),
            address: "fd00::1".into(),
            id: Some(MemberId(u64::MAX)),
            record: Some(Record::new("i".into(), "a".into())),
            condition: Condition::Streaming,
            need: Some(Repair::Rewind),
            stopping: true,
            has_room: true,
            latency: Some(Latency::High),
            slot_copies: 2,
            sees_primary: false,
            returned: Some(Returned { former: Some(MemberId(6)) }),
            received: Some(Lsn(8)),
            disconnected_at: Some(at(3, 9)),
            source: Some(Source {
                history: vec![at(1, 2)],
                flushed: Lsn(5),
                slots: [MemberId(4)].into(),
                checkpointed: true,
            }),
        }
    }

    #[test]
    fn a_report_crosses_the_wire_whole() {
        let records = [None, report().record, report().record.map(|record| record.opened())];
        for (record, last) in records.iter().flat_map(|record| records.iter().map(move |last| (record, last))) {
            let report = Report { record: record.clone(), ..report() };
            assert_eq!(decode(encode(&report, last.as_ref()), last.clone()).unwrap(), report);
        }
    }

    #[test]
    fn an_address_that_could_alter_a_connection_string_is_refused() {
        assert!(
            decode(proto::Report { address: "10.0.0.1 sslmode=disable".into(), ..encode(&report(), None) }, None)
                .is_err()
        );
    }
}
