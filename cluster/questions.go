package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/limitkv/limitkv/internal/node"
)

// Nodes can put questions to each other, which the cluster carries without looking into them.

// minCallTimeout lets a leader take some seconds over an answer, however short the request timeout.
const minCallTimeout = 10 * time.Second

var errNoAnswer = errors.New("this node answers no questions yet")

// AnswerWith sets the function that answers Ask and Call. It is called concurrently.
func (n *Node) AnswerWith(respond func(question []byte) []byte) { n.respond.Store(&respond) }

// Ask puts a question to all other members, and returns the answers that come within a second.
// Members that are down, or too old to know the call, are left out.
func (n *Node) Ask(question []byte) [][]byte { return n.peers.ask(n.server.members(), question) }

// Call puts a question to the leader, which may be this node. The question may be answered more
// than once, by different leaders. The error is node.ErrNoLeader.
func (n *Node) Call(question []byte) ([]byte, error) {
	q := &LeaderQuestion{n.machine.cluster(), question}
	return callLeader(n.proposer, func(ctx context.Context, to leader) (LeaderAnswer, error) {
		if to.remote != nil {
			return askLeader.Call(ctx, to.remote.Client, q)
		}
		answered := make(chan LeaderAnswer, 1)
		go func() { answered <- n.answerAsLeader(q) }()
		select {
		case answer := <-answered:
			return answer, nil
		case <-ctx.Done():
			return LeaderAnswer{}, ctx.Err()
		}
	})
}

func (n *Node) answerAsLeader(q *LeaderQuestion) LeaderAnswer {
	respond := n.respond.Load()
	if respond == nil || !n.Leads() || !n.machine.belongsTo(q.Cluster) {
		return LeaderAnswer{}
	}
	return LeaderAnswer{Led: true, Answer: (*respond)(q.Question)}
}

// callLeader repeats an attempt on the leader that a proposer would use, until one answers.
func callLeader(p *proposer, attempt func(context.Context, leader) (LeaderAnswer, error)) ([]byte, error) {
	ctx, cancel := context.WithTimeout(p.group.Context(), max(p.timeout, minCallTimeout))
	defer cancel()
	for ; ctx.Err() == nil; p.group.Sleep(retryAfter) {
		if lead := p.leaders.leader(); lead.id != "" {
			if answer, err := attempt(ctx, lead); err == nil && answer.Led {
				return answer.Answer, nil
			}
		}
	}
	return nil, node.ErrNoLeader
}

// ask puts a question to those of some members that are up.
func (ps *peerSet) ask(members []raft.Server, question []byte) (answers [][]byte) {
	ctx, cancel := context.WithTimeout(ps.group.Context(), staleAfter)
	defer cancel()
	type reply struct {
		answer []byte
		err    error
	}
	replies, asked := make(chan reply, len(members)), 0
	for _, member := range members {
		if r := ps.at(member); r != nil && ps.reportOf(member) != nil {
			asked++
			go func() {
				answer, err := askQuestion.Call(ctx, r.Client, question)
				replies <- reply{answer, err}
			}()
		}
	}
	for range asked {
		if r := <-replies; r.err == nil {
			answers = append(answers, r.answer)
		}
	}
	return answers
}
