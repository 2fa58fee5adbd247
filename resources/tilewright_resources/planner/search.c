/* A complete search for offsets within a capacity.

   Time is cut into sections, and blocks are placed from the bottom up. In a valley of the skyline, the search takes a
   block that could lie on the floor, and either puts it there or rules that it rests on a block still to come. That
   covers every packing in which no block can sink, and there is such a packing whenever there is any.

   After each decision, edge finding works out how much room every block must leave below and above itself. Stretches
   of time that no remaining block joins are solved one by one. Restarts turn to the sections that failed most, and
   put the blocks that were left over in them lower. */

#include <stdint.h>
#include <stdlib.h>

#include "system.h"

enum { IMPOSSIBLE, FOUND, UNDECIDED };
enum { BELOW, ABOVE };

#define ROUNDS 8
#define KEPT_FAILURES 0.75 /* from one round to the next */
#define PRIORITY_NOISE 0.3

typedef struct {
    int64_t size, first, end, duration; /* live in the sections [first, end) */
} given_block;

typedef struct {
    int64_t room[2]; /* the least that it must leave BELOW and ABOVE; once placed, room[BELOW] is its offset */
    int64_t support; /* the top of the placed blocks under it */
    int32_t placed;
    int32_t out_of_turn; /* its support has the same lifetime, and the two are to be tried only the other way up */
} block_state;

typedef struct {
    int64_t size;
    int32_t first, end;
    block_state now;
    double priority, blame;
} block;

typedef struct {
    block *changed;
    block_state before;
} change;

typedef struct {
    block **blocks;
    int32_t count, dirty;
    int64_t floor, load; /* the least offset and the total size of its remaining blocks */
    int32_t joining;     /* remaining blocks that are also live in the section before */
    int32_t candidates;  /* blocks that can lie on its floor; 0 while one that might is waiting for a lower valley */
} section;

/* A block as edge finding sees it, from one side: it lies within [start, limit). */
typedef struct {
    int64_t start, limit, size, end, raised;
    block *source;
} task;

typedef struct {
    int64_t capacity, nodes, failure_count;
    double deadline, *failures;
    uint64_t random;
    int lowest_first;
    section *sections;
    block **spare;
    task *tasks;
    change *trail;
    size_t changes, trail_room;
} search;

/* The remaining blocks of the sections [first, end). */
typedef struct {
    block **blocks;
    int32_t count, first, end;
} stretch;

static int solve(search *self, stretch part);

static void *checked(void *allocation) {
    if (!allocation) abort();
    return allocation;
}

static double uniform(search *self) {
    self->random = self->random * 6364136223846793005u + 1442695040888963407u;
    return (double)(self->random >> 11) / 9007199254740992.0;
}

static int overlap(const block *a, const block *b) { return a->first < b->end && b->first < a->end; }

static int spans(const block *b, int32_t first, int32_t end) { return b->first == first && b->end == end; }

static void remember(search *self, block *changed) {
    if (self->changes == self->trail_room) {
        self->trail_room = 2 * self->changes + 1024;
        self->trail = checked(realloc(self->trail, self->trail_room * sizeof(change)));
    }
    self->trail[self->changes++] = (change){changed, changed->now};
}

static void undo(search *self, size_t changes) {
    while (self->changes > changes) {
        change *last = &self->trail[--self->changes];
        last->changed->now = last->before;
    }
}

static void require_room(search *self, block *b, int side, int64_t room) {
    if (room <= b->now.room[side]) return;
    remember(self, b);
    b->now.room[side] = room;
    for (int32_t s = b->first; s < b->end; s++) self->sections[s].dirty = 1;
}

/* Of tasks sorted by start, takes those that must end by `limit`. Any other that cannot lie before or among them
   must start after them. Returns the next lower limit, 0 if there is none, or -1 if they do not fit. */
static int64_t raise_past(task *tasks, int32_t count, int64_t limit) {
    int64_t load = 0, end = 0, earlier_end = INT64_MIN, next_limit = 0;
    for (task *t = tasks + count; t-- > tasks;) {
        if (t->limit <= limit) {
            load += t->size;
            if (t->start + load > end) end = t->start + load;
            if (t->limit < limit && t->limit > next_limit) next_limit = t->limit;
        }
        t->end = end;
    }
    if (end > limit) return -1;
    for (task *t = tasks; t < tasks + count; t++) {
        if (t->limit <= limit) {
            if (t->start + load > earlier_end) earlier_end = t->start + load;
            load -= t->size;
        } else if (earlier_end > limit - t->size) {
            if (end > t->raised) t->raised = end;
        } else if (t->start + load + t->size > limit && t->end > t->raised) {
            t->raised = t->end;
        }
    }
    return next_limit;
}

/* Returns whether the section's remaining blocks may still fit. */
static int find_edges(search *self, const section *at, int side) {
    task *tasks = self->tasks;
    int32_t count = 0;
    int64_t limit = 0, load = 0, tightest = INT64_MAX;
    for (int32_t n = 0, place; n < at->count; n++) {
        block *b = at->blocks[n];
        if (b->now.placed) continue;
        task next = {b->now.room[side], self->capacity - b->now.room[!side], b->size, 0, 0, b};
        for (place = count++; place && tasks[place - 1].start > next.start; place--) tasks[place] = tasks[place - 1];
        tasks[place] = next;
        if (next.limit > limit) limit = next.limit;
        if (next.limit < tightest) tightest = next.limit;
        load += next.size;
    }
    if (!count || tasks[count - 1].start + load <= tightest) return 1;
    while (limit > 0) limit = raise_past(tasks, count, limit);
    if (limit < 0) return 0;
    for (task *t = tasks; t < tasks + count; t++) {
        if (t->raised + t->size > t->limit) return 0;
        require_room(self, t->source, side, t->raised);
    }
    return 1;
}

static int propagate(search *self, stretch part) {
    for (int again = 1; again;) {
        again = 0;
        for (int32_t s = part.first; s < part.end; s++) {
            section *at = &self->sections[s];
            if (!at->dirty) continue;
            at->dirty = 0, again = 1;
            if (find_edges(self, at, ABOVE) && find_edges(self, at, BELOW)) continue;
            self->failures[s]++, self->failure_count++;
            for (int32_t n = 0; n < at->count; n++) at->blocks[n]->blame += !at->blocks[n]->now.placed;
            for (s = part.first; s < part.end; s++) self->sections[s].dirty = 0;
            return 0;
        }
    }
    return 1;
}

static void survey(search *self, stretch part) {
    section *sections = self->sections;
    for (section *at = sections + part.first; at <= sections + part.end; at++)
        at->floor = INT64_MAX, at->load = at->joining = at->candidates = 0;
    for (int32_t n = 0; n < part.count; n++) {
        const block next = *part.blocks[n];
        for (section *at = sections + next.first; at < sections + next.end; at++) {
            if (next.now.room[BELOW] < at->floor) at->floor = next.now.room[BELOW];
            at->load += next.size;
        }
        sections[next.first + 1].joining++;
        sections[next.end].joining--;
    }
    for (int32_t s = part.first + 1; s < part.end; s++) sections[s].joining += sections[s - 1].joining;
}

static int is_in_valley(const search *self, const block *b) {
    for (int32_t s = b->first; s < b->end; s++)
        if (self->sections[s].floor != b->now.room[BELOW]) return 0;
    return 1;
}

/* Rules that a block rests on one that is still to be placed. */
static void lift(search *self, stretch part, block *lifted) {
    int64_t lowest = self->capacity;
    for (int32_t n = 0; n < part.count; n++) {
        const block *under = part.blocks[n];
        if (under != lifted && overlap(under, lifted) && under->now.room[BELOW] + under->size < lowest)
            lowest = under->now.room[BELOW] + under->size;
    }
    require_room(self, lifted, BELOW, lowest);
}

/* Puts a block as low as it can be, and solves the rest. */
static int place(search *self, stretch part, block *placed) {
    int64_t top = placed->now.room[BELOW] + placed->size;
    int32_t kept = 0, by_choice = !spans(placed, part.first, part.end);
    size_t changes = self->changes;
    remember(self, placed);
    placed->now.placed = 1;
    for (int32_t n = 0; n < part.count; n++) {
        block *other = part.blocks[n];
        if (other == placed) continue;
        part.blocks[kept++] = other;
        if (!overlap(other, placed) || top <= other->now.support) continue;
        remember(self, other);
        other->now.support = top;
        other->now.out_of_turn =
            by_choice && spans(other, placed->first, placed->end) && other->priority > placed->priority;
        require_room(self, other, BELOW, top);
    }
    part.blocks[part.count = kept] = placed;
    int outcome = solve(self, part);
    if (outcome != FOUND) undo(self, changes);
    return outcome;
}

/* Solves the blocks before section `cut` and those from it on, starting where failure is likelier. */
static int solve_apart(search *self, stretch part, int32_t cut) {
    int32_t early = 0, late = 0;
    for (int32_t n = 0; n < part.count; n++) {
        if (part.blocks[n]->first < cut) part.blocks[early++] = part.blocks[n];
        else self->spare[late++] = part.blocks[n];
    }
    for (int32_t n = 0; n < late; n++) part.blocks[early + n] = self->spare[n];
    stretch halves[2] = {{part.blocks, early, part.first, cut}, {part.blocks + early, late, cut, part.end}};
    double failures[2] = {0, 0};
    for (int32_t s = part.first; s < part.end; s++) failures[s >= cut] += self->failures[s];
    int first = failures[1] * early > failures[0] * late;
    int outcome = solve(self, halves[first]);
    return outcome == FOUND ? solve(self, halves[!first]) : outcome;
}

/* The section with the most failures for each way of filling its floor. */
static int32_t hardest_section(search *self, stretch part, int32_t candidates) {
    section *sections = self->sections;
    for (int32_t n = 0; n < candidates; n++)
        for (int32_t s = self->spare[n]->first; s < self->spare[n]->end; s++) sections[s].candidates++;
    for (int32_t n = 0; n < part.count; n++) {
        const block *b = part.blocks[n];
        if (is_in_valley(self, b)) continue;
        for (int32_t s = b->first; s < b->end; s++)
            if (sections[s].floor == b->now.room[BELOW]) sections[s].candidates = 0;
    }
    int32_t hardest = 0;
    double most = 0;
    for (int32_t s = part.first; s < part.end; s++) {
        if (!sections[s].candidates) continue;
        int can_stay_empty = sections[s].floor + sections[s].load < self->capacity;
        double score = (1 + self->failures[s]) / (sections[s].candidates + can_stay_empty);
        if (score > most) most = score, hardest = s;
    }
    return hardest;
}

/* Of the candidates in `spare`, the block to decide on next. */
static block *choose(search *self, stretch part, int32_t candidates) {
    int32_t within = self->lowest_first ? -1 : hardest_section(self, part, candidates);
    block *best = NULL;
    for (int32_t n = 0; n < candidates; n++) {
        block *b = self->spare[n];
        if (spans(b, part.first, part.end)) return b;
        if (within >= 0 && (within < b->first || within >= b->end)) continue;
        int64_t height = best ? b->now.room[BELOW] - best->now.room[BELOW] : -1;
        if (height < 0 || (height == 0 && b->priority > best->priority)) best = b;
    }
    return best;
}

/* Whatever the outcome, the caller undoes what this leaves on the trail. */
static int solve(search *self, stretch part) {
    if (!part.count) return FOUND;
    part.first = INT32_MAX, part.end = 0;
    for (int32_t n = 0; n < part.count; n++) {
        if (part.blocks[n]->first < part.first) part.first = part.blocks[n]->first;
        if (part.blocks[n]->end > part.end) part.end = part.blocks[n]->end;
    }
    while (propagate(self, part)) {
        if (--self->nodes <= 0 || monotonic_seconds() > self->deadline) return UNDECIDED;
        survey(self, part);
        for (int32_t s = part.first + 1; s < part.end; s++)
            if (!self->sections[s].joining) return solve_apart(self, part, s);
        int32_t candidates = 0, lifted = 0;
        for (int32_t n = 0; n < part.count; n++) {
            block *b = part.blocks[n];
            if (!is_in_valley(self, b)) continue;
            if (b->now.support + b->size <= b->now.room[BELOW]) return IMPOSSIBLE; /* it could sink into that gap */
            if (b->now.support < b->now.room[BELOW] || b->now.out_of_turn) lift(self, part, b), lifted = 1;
            else self->spare[candidates++] = b;
        }
        if (lifted) continue;
        block *chosen = choose(self, part, candidates);
        int outcome = place(self, part, chosen);
        /* A block that is live throughout can be moved to the bottom of any packing, so it needs no second try. */
        if (outcome != IMPOSSIBLE || spans(chosen, part.first, part.end)) return outcome;
        lift(self, part, chosen);
    }
    return IMPOSSIBLE;
}

/* Long-lived blocks go first, or large ones, or those in the fullest sections. */
static void prioritise(search *self, stretch all, const given_block *given) {
    int rule = (int)(3 * uniform(self));
    survey(self, all);
    for (int32_t n = 0; n < all.count; n++) {
        block *b = all.blocks[n];
        double weight = rule == 1 ? (double)b->size : 1;
        for (int32_t s = b->first; s < b->end && rule == 2; s++) {
            double crowding = (double)self->capacity / (double)(1 + llabs(self->capacity - self->sections[s].load));
            if (crowding > weight) weight = crowding;
        }
        b->priority = (double)given[n].duration * weight * (1 + PRIORITY_NOISE * uniform(self));
    }
}

static int solve_in_rounds(search *self, stretch all, int64_t nodes) {
    for (int round = 0; round < ROUNDS; round++) {
        for (int32_t s = 0; s < all.end; s++) self->failures[s] *= KEPT_FAILURES, self->sections[s].dirty = 1;
        self->nodes = nodes, self->failure_count = 1;
        int outcome = solve(self, all);
        if (outcome != UNDECIDED) return outcome;
        undo(self, 0);
        for (int32_t n = 0; n < all.count; n++) {
            all.blocks[n]->priority *= 1 + uniform(self) * all.blocks[n]->blame / (double)self->failure_count;
            all.blocks[n]->blame = 0;
        }
    }
    return UNDECIDED;
}

/* A few rounds of at most `nodes` nodes. `failures` has a count for each section, to be kept for the next call. */
int32_t tw_pack(const given_block *given, int64_t count, double *failures, int64_t section_count, int64_t capacity,
                int64_t nodes, int64_t seed, double seconds, int64_t *offsets) {
    search self = {.capacity = capacity, .deadline = monotonic_seconds() + seconds, .failures = failures};
    block *blocks = checked(calloc(count, sizeof(block)));
    block **lists = checked(calloc((2 + section_count) * count, sizeof(block *)));
    self.sections = checked(calloc(section_count + 1, sizeof(section)));
    self.tasks = checked(calloc(count, sizeof(task)));
    self.spare = lists + count;
    self.random = (uint64_t)seed * 0x9E3779B97F4A7C15u;
    self.lowest_first = uniform(&self) < 1.0 / 3;
    for (int64_t s = 0; s < section_count; s++) self.sections[s].blocks = lists + (2 + s) * count;
    for (int64_t n = 0; n < count; n++) {
        blocks[n] = (block){.size = given[n].size, .first = (int32_t)given[n].first, .end = (int32_t)given[n].end};
        lists[n] = &blocks[n];
        for (section *at = self.sections + blocks[n].first; at < self.sections + blocks[n].end; at++)
            at->blocks[at->count++] = &blocks[n];
    }
    stretch all = {lists, (int32_t)count, 0, (int32_t)section_count};
    prioritise(&self, all, given);
    int outcome = solve_in_rounds(&self, all, nodes);
    for (int64_t n = 0; n < count; n++) offsets[n] = blocks[n].now.room[BELOW];
    free(blocks), free(lists), free(self.sections), free(self.tasks), free(self.trail);
    return outcome;
}
