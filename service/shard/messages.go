package shard

import (
	"bytes"
	"encoding/gob"
	"errors"

	"github.com/limitkv/limitkv/engine/limiter"
	"github.com/limitkv/limitkv/internal/node"
	"github.com/limitkv/limitkv/internal/slots"
	"github.com/limitkv/limitkv/internal/wire"
	"github.com/limitkv/limitkv/service"
)

// kind is what one node asks of another. Any question may arrive twice.
type kind uint8

const (
	// askService is the service's own question, for any member.
	askService kind = iota

	// These are for the leader of any shard.
	askNote
	askDescription
	askMarks
	askUsages
	askAdopt
	askPlan
	askMove
	askBackup

	// These are for the keeper's leader.
	askAdd
	askRemove
	askHold
	askNews
	askPolicyPage

	// Format 2 releases reject the following. askAnnounce and askDrain are for any member, and askAssume is for a leader.
	askAnnounce
	askAssume
	askDrain
)

// question and answer have the fields of all kinds. Each kind uses a few.
type question struct {
	Kind kind
	// Data is a key, encoded ops, or the service's question.
	Data []byte
	// Note is a map for the shard to store, if it is later than its own.
	Note          *note
	Name, Address string
	Slots         slots.Range
	// Version and Revision are those of the asker's map and policies.
	Version, Revision uint64
	// Token names a backup, or the catalog that Cursor belongs to.
	Token         uint64
	Cursor, Count int
	// Provisional is set if the sender of askAnnounce has not caught up with its shard since it started.
	Provisional bool
	Migration   migrationRequest
}

type answer struct {
	Err      string
	NoLeader bool

	Data        []byte
	Note        *note
	Description description
	Marks       []limiter.Pressure
	Usages      []service.Usage
	Moved       bool
	// Slots and Bytes are a planned move's.
	Slots     slots.Range
	Bytes     int
	Moves     uint64
	Migration migrationStatus
	// Changes are those of the policies after the asker's revision, or a page of them all.
	Changes  [][]byte
	TooOld   bool
	Revision uint64
	Token    uint64
	Cursor   int
	Ready    bool
}

func encode[M *question | *answer](message M) []byte {
	var data bytes.Buffer
	_ = gob.NewEncoder(&data).Encode(message) // Every field can be encoded, and a buffer takes it all.
	return data.Bytes()
}

func decode[M question | answer](data []byte) (*M, error) {
	message := new(M)
	return message, gob.NewDecoder(bytes.NewReader(data)).Decode(message)
}

var errMalformed = errors.New("a message between shards is malformed")

// call puts a question to a group's leader.
func call(to Group, q *question) (*answer, error) {
	data, err := to.Call(encode(q))
	if err != nil {
		return nil, err
	}
	a, err := decode[answer](data)
	switch {
	case err != nil:
		return nil, errors.New("the cluster does not understand: upgrade it")
	case !isRange(a.Slots) || !a.Note.sound() || !a.Description.Note.sound():
		return nil, errMalformed
	case a.NoLeader:
		return nil, node.ErrNoLeader
	case a.Err != "":
		return nil, errors.New(a.Err)
	}
	return a, nil
}

// handle answers another node's question.
func (r *Router) handle(data []byte) []byte {
	var a answer
	q, err := decode[question](data)
	if err == nil && (!isRange(q.Slots) || q.Count < 0 || !q.Note.sound()) {
		err = errMalformed
	}
	if err == nil {
		err = r.checkRequest(q)
	}
	if err == nil {
		err = r.dispatch(q, &a)
	}
	if err != nil {
		a = answer{Err: err.Error(), NoLeader: errors.Is(err, node.ErrNoLeader)}
	}
	return encode(&a)
}

func (r *Router) dispatch(q *question, a *answer) (err error) {
	switch q.Kind {
	case askService:
		if respond := r.answer.Load(); respond != nil {
			a.Data = (*respond)(q.Data)
		}
	case askNote:
		a.Note = noteOf(r.Local().Ownership())
	case askDescription:
		a.Description, err = r.describe(q.Note, q.Count > 0)
	case askMarks:
		a.Marks, err = r.marks(q.Data)
	case askUsages:
		a.Usages, a.Moved, err = r.ownUsages(q.Data, q.Count)
	case askAdopt:
		err = r.adopt(q.Note, q.Slots)
	case askPlan:
		a.Slots, a.Bytes = r.Local().PlanMove(q.Slots, q.Count)
	case askMove:
		a.Migration, err = r.migrate(q.Note, q.Migration)
	case askBackup:
		err = r.backups.serve(r, q, a)
	case askAdd:
		err = r.coordinator.add(q.Name, q.Address)
	case askRemove:
		err = r.coordinator.remove(q.Name)
	case askHold:
		a.Moves, err = r.coordinator.hold(q.Migration.DeferCutover)
	case askNews:
		r.news(q, a)
	case askPolicyPage:
		err = r.policyPage(q, a)
	case askAnnounce:
		r.fencing.receiveAnnouncement(q)
	case askAssume:
		err = r.assumeShard(q.Note)
	case askDrain:
		a.Ready = r.drainUnsplitBatches()
	default:
		err = errors.New("an unknown question: upgrade this node")
	}
	return err
}

// marks returns the pressure that this node would give each of some encoded ops.
func (r *Router) marks(encoded []byte) (marks []limiter.Pressure, err error) {
	var ops []limiter.Op
	var decoder limiter.Decoder
	reader := wire.NewReader(encoded)
	for reader.Len() > 0 {
		ops = decoder.Group(&reader, ops)
	}
	if mark := r.mark.Load(); mark != nil {
		(*mark)(ops)
	}
	for i := range ops {
		marks = append(marks, ops[i].Pressure)
	}
	return marks, reader.Err()
}
