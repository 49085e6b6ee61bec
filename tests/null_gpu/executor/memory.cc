// Loads, stores and asynchronous copies, each checked for bounds, alignment and races.
#include "machine.h"
#include "../library/tensor_map.h"

namespace {

enum Access { READ, WRITE };

// Whether nothing orders the access that left this stamp before one that is made now.
struct Order {
    u32 others_start, others_count, epoch, own;
    Order(const Warp &warp, const Region &region)
        : others_start(machine.launch_epoch),
          others_count(&region == &machine.shared ? 0 : machine.block_epoch - others_start), epoch(machine.epoch),
          own(epoch + warp.index) {}
    bool other_block(u32 stamp) const { return stamp - others_start < others_count; }
    bool other_warp(u32 stamp) const { return (stamp >= epoch) & (stamp != own); }
    bool races(u32 stamp) const { return other_block(stamp) | other_warp(stamp); }
};

[[noreturn]] void report_race(const Order &order, const Region &region, u64 at, Access access, u32 stamp,
                              Access other) {
    const char *who = stamp == IN_FLIGHT         ? "a copy that was not waited for"
                      : order.other_block(stamp) ? "another block"
                                                 : "another warp, with no barrier between,";
    fault("race: %s byte %lu of %s, which %s %s", access ? "writes" : "reads", at, region.name, who,
          other ? "writes" : "reads");
}

// A store that changes nothing races with nothing, except a copy in flight. `bytes` is null if they are not known yet.
template <Access ACCESS, int CELLS>
inline void stamp(Warp &warp, const Region &region, u64 at, int size, const u8 *bytes) {
    const Order order(warp, region);
    u64 first = region.first_cell + (at >> region.cell_bits);
    u32 *__restrict writers = machine.writers + first, *__restrict readers = machine.readers + first, raced = 0;
    int cells = CELLS ?: std::max(size >> region.cell_bits, 1);
    for (int cell = 0; cell < cells; cell++)
        raced |= order.races(writers[cell]) | (ACCESS == WRITE && order.races(readers[cell]));
    if (raced) [[unlikely]] {
        bool idle = ACCESS == WRITE && bytes && !memcmp(region.start + at, bytes, size);
        for (int cell = 0; cell < cells; cell++) {
            if (order.races(writers[cell]) && (!idle || writers[cell] == IN_FLIGHT))
                report_race(order, region, at, ACCESS, writers[cell], WRITE);
            if (ACCESS == WRITE && order.races(readers[cell]) && !idle)
                report_race(order, region, at, ACCESS, readers[cell], READ);
        }
        return;
    }
    for (int cell = 0; cell < cells; cell++)
        if (ACCESS == WRITE)
            writers[cell] = bytes ? order.own : IN_FLIGHT;
        else {
            u32 reader = readers[cell], now = order.other_warp(reader) ? order.epoch + SEVERAL_WARPS : order.own;
            readers[cell] = order.other_block(reader) ? reader : now;
        }
}

template <Access ACCESS>
inline u8 *access(Warp &warp, const Region &region, u64 at, int size, const u8 *bytes = nullptr) {
    if (at > region.size || region.size - at < u64(size)) [[unlikely]]
        fault("out of bounds: %s %d bytes at %ld of %s, which has %lu", ACCESS ? "writes" : "reads", size, at,
              region.name, region.size);
    if (region.first_cell >= 0) {
        int cells = size >> region.cell_bits;
        (cells == 8   ? stamp<ACCESS, 8>
         : cells == 4 ? stamp<ACCESS, 4>
                      : stamp<ACCESS, 0>)(warp, region, at, size, bytes);
    }
    return region.start + at;
}

inline void require_alignment(u64 address, int size) {
    if (address & (size - 1)) [[unlikely]]
        fault("misaligned: %d bytes at an address that ends in 0x%02lx", size, address & 255);
}

template <Access ACCESS> inline u8 *global(Warp &warp, u64 address, int size, const u8 *bytes = nullptr) {
    u64 tensor = (address >> 48) - 1;
    if (tensor >= machine.launch.tensor_count) [[unlikely]]
        fault("the address 0x%lx comes from no argument", address);
    const Region &region = machine.launch.tensors[tensor];
    return access<ACCESS>(warp, region, (address << 16 >> 16) - u64(region.start), size, bytes);
}

template <Access ACCESS> inline u8 *shared(Warp &warp, u32 address, int size, const u8 *bytes = nullptr) {
    require_alignment(address, size);
    return access<ACCESS>(warp, machine.shared, i64(address) - SHARED_START, size, bytes);
}

// What a warp's access costs beside the least that its bytes could.
void count_sectors(Op &op, const u64 *addresses, u32 mask, int size) {
    std::vector<u64> starts;
    EACH_OF(lane, mask) starts.push_back(addresses[lane]);
    std::sort(starts.begin(), starts.end());
    for (size_t i = 0; i < starts.size(); i++) {
        op.counts.least_cost += (!i || starts[i] != starts[i - 1]) * size;
        op.counts.cost += (!i || starts[i] / 32 != starts[i - 1] / 32) * 32;
    }
}

// Lanes are served 128 bytes at a time, and each bank gives one word in a pass.
void count_passes(Op &op, const u64 *addresses, u32 mask, int size) {
    int together = std::min(32, 128 / size);
    for (int first = 0; first < 32; first += together) {
        std::vector<u64> words;
        EACH_OF(lane, mask & ALL_LANES >> (32 - together) << first) words.push_back(addresses[lane] / 4);
        std::sort(words.begin(), words.end());
        int in_bank[32] = {}, passes = 0;
        for (size_t i = 0; i < words.size(); i++)
            passes = std::max(passes, in_bank[words[i] % 32] += !i || words[i] != words[i - 1]);
        op.counts.least_cost += passes > 0, op.counts.cost += passes;
    }
}

enum Space { GLOBAL, SHARED, PARAMETER };

template <Space SPACE> void find_addresses(Warp &warp, Op &op, int operand, u32 mask, int size, u64 *addresses) {
    EACH_LANE(lane)
        addresses[lane] =
            SPACE == GLOBAL ? warp.global_address(op, operand, lane) : warp.shared_address(op, operand, lane);
    if (machine.launch.counting && SPACE != PARAMETER)
        (SPACE == GLOBAL ? count_sectors : count_passes)(op, addresses, mask, size);
}

const u8 *parameter(u64 offset, int size) {
    if (offset > machine.launch.parameter_bytes || machine.launch.parameter_bytes - offset < u64(size))
        fault("0x%lx is not the address of a parameter", offset);
    return machine.launch.parameters + offset;
}

template <Space SPACE, class T> void load(Warp &warp, Op &op) {
    u64 addresses[32];
    int count = op.count, size = count * sizeof(T);
    find_addresses<SPACE>(warp, op, count, warp.mask, size, addresses);
    EACH_OF(lane, warp.mask) {
        u64 address = addresses[lane];
        require_alignment(address, size);
        const T *values = (const T *)(SPACE == GLOBAL   ? global<READ>(warp, address, size)
                                      : SPACE == SHARED ? shared<READ>(warp, address, size)
                                                        : parameter(address, size));
        for (int i = 0; i < count; i++) {
            warp.at(op, i)[lane] = values[i];
            if (op.wide) warp.at(op, i)[lane + 32] = u64(values[i]) >> 32;
        }
    }
}

template <Space SPACE, class T> void store(Warp &warp, Op &op) {
    u64 addresses[32];
    int count = op.count, size = count * sizeof(T);
    find_addresses<SPACE>(warp, op, 0, warp.mask, size, addresses);
    EACH_OF(lane, warp.mask) {
        T values[8];
        for (int i = 0; i < count; i++)
            values[i] = sizeof(T) == 8 ? warp.wide(op, 2 + i, lane) : warp.at(op, 2 + i)[lane];
        u64 address = addresses[lane];
        require_alignment(address, size);
        u8 *bytes = (u8 *)values;
        u8 *target =
            SPACE == GLOBAL ? global<WRITE>(warp, address, size, bytes) : shared<WRITE>(warp, address, size, bytes);
        size == 16 ? memcpy(target, bytes, 16) : memcpy(target, bytes, size);
    }
}

template <Space SPACE> Handler decode_access(Opcode &code, Op &op) {
    std::string type = code.take_last();
    op.count = code.take("v2") ? 2 : code.take("v4") ? 4 : code.take("v8") ? 8 : 1;
    op.size = type.size() > 1 ? atoi(type.c_str() + 1) / 8 : 0;
    code.take_any("ca", "cg", "cs", "nc", "wb"), code.take_any("L1::evict_first", "L1::evict_last");
    auto make = [&]<class T>(T) -> Handler {
        if (code.name == "st") return store<SPACE, T>;
        return type[0] == 's' ? load<SPACE, std::make_signed_t<T>> : load<SPACE, T>;
    };
    return op.size == 1   ? make(u8{})
           : op.size == 2 ? make(u16{})
           : op.size == 4 ? make(u32{})
           : op.size == 8 ? make(u64{})
                          : nullptr;
}

// ldmatrix and stmatrix. Lane 8m + r gives the address of row r of matrix m, and lane 4r + c holds its pair c.
template <Access ACCESS> void move_matrices(Warp &warp, Op &op) {
    require_all_lanes(warp);
    u64 addresses[32];
    find_addresses<SHARED>(warp, op, ACCESS == READ ? op.count : 0, ALL_LANES >> (32 - 8 * op.count), 16, addresses);
    for (int matrix = 0; matrix < op.count; matrix++) {
        u16 rows[8][8];
        u32 *plane = warp.at(op, ACCESS == READ ? matrix : 2 + matrix);
        auto transpose = [&] {
            for (int row = 0; row < 8 && op.flag; row++)
                for (int column = 0; column < row; column++) std::swap(rows[row][column], rows[column][row]);
        };
        if (ACCESS == WRITE) memcpy(rows, plane, sizeof rows), transpose();
        for (int row = 0; row < 8; row++) {
            u8 *own = (u8 *)rows[row], *memory = shared<ACCESS>(warp, addresses[8 * matrix + row], 16, own);
            ACCESS == READ ? memcpy(own, memory, 16) : memcpy(memory, own, 16);
        }
        if (ACCESS == READ) transpose(), memcpy(plane, rows, sizeof rows);
    }
}

// The source is read at once and the target is spoiled at once, but the bytes land as late as they may.
void start_copy(Warp &warp, std::vector<Transfer> &transfers, u32 target, int size, u64 source, int read) {
    Transfer copy{read ? global<READ>(warp, source, read) : nullptr, {}, target, u16(read), u16(size)};
    read == 16 ? memcpy(copy.bytes, copy.source, 16) : memcpy(copy.bytes, copy.source, read);
    memset(shared<WRITE>(warp, target, size), POISON, size);
    transfers.push_back(copy);
}

void land(Warp &warp, const Transfer &transfer, u32 writer) {
    if (transfer.read == 16 ? memcmp(transfer.source, transfer.bytes, 16)
                            : memcmp(transfer.source, transfer.bytes, transfer.read))
        fault("race: %s memory changed before this wait for the instruction that reads it",
              transfer.target ? "global" : "shared");
    const Region &region = machine.shared;
    if (!transfer.target) return void(access<READ>(warp, region, transfer.source - region.start, 16));
    u32 at = transfer.target - SHARED_START;
    transfer.size == 16 ? memcpy(region.start + at, transfer.bytes, 16)
                        : memcpy(region.start + at, transfer.bytes, transfer.size);
    std::fill_n(machine.writers + region.first_cell + (at >> region.cell_bits), transfer.size >> region.cell_bits,
                writer);
}

void copy_async(Warp &warp, Op &op) {
    u64 sources[32];
    u32 size = warp.at(op, 4)[0], *reads = warp.at(op, op.operands.size() - 1), reading = 0;
    EACH_OF(lane, warp.mask) reading |= u32(reads[lane] > 0) << lane;
    find_addresses<GLOBAL>(warp, op, 2, reading, size, sources);
    EACH_OF(lane, warp.mask) {
        if (reads[lane] > size) fault("a copy of %u bytes cannot read %u", size, reads[lane]);
        if (reads[lane]) require_alignment(sources[lane], size);
        start_copy(warp, warp.copies.transfers, warp.shared_address(op, 0, lane), size, sources[lane], reads[lane]);
    }
}

Barrier &barrier_at(u32 address) {
    for (Barrier &barrier : machine.barriers)
        if (barrier.address == address) return barrier;
    fault("there is no initialized mbarrier at %u", address);
}

void advance(Barrier &barrier) {
    machine.progress++;
    if (barrier.waiting < 0) fault("more arrivals than the mbarrier expects");
    if (!barrier.waiting && !barrier.bytes) barrier.phase ^= 1, barrier.waiting = barrier.expected;
}

void try_wait(Warp &warp, Op &op) {
    int lane = std::countr_zero(warp.mask);
    Barrier &barrier = barrier_at(warp.shared_address(op, 1, lane));
    u32 parity = warp.at(op, 3)[lane] & 1;
    if (barrier.phase == parity && !barrier.transfers.empty()) {
        for (const Transfer &transfer : barrier.transfers) land(warp, transfer, 0), barrier.bytes -= transfer.size;
        barrier.transfers.clear();
        advance(barrier);
    }
    std::fill_n(warp.at(op, 0), 32, barrier.phase != parity);
    if (barrier.phase == parity) warp.state = Warp::POLLING;
}

Handler decode_barrier(Opcode &code, Op &op) {
    if (!code.take_any("shared::cta", "shared") || !code.take("b64")) return nullptr;
    if (code.take("init"))
        return [](Warp &warp, Op &op) {
            EACH_OF(lane, warp.mask) {
                u32 address = warp.shared_address(op, 0, lane);
                i32 count = warp.at(op, 2)[lane];
                const u8 opaque[8] = {1, 2, 3, 4, 5, 6, 7, 8};
                memcpy(shared<WRITE>(warp, address, 8, opaque), opaque, 8);
                std::erase_if(machine.barriers, [&](Barrier &old) { return old.address == address; });
                machine.barriers.push_back({address, 0, count, count, 0, {}});
            }
        };
    if (code.take("inval"))
        return [](Warp &warp, Op &op) {
            EACH_OF(lane, warp.mask) {
                Barrier &barrier = barrier_at(warp.shared_address(op, 0, lane));
                if (!barrier.transfers.empty()) fault("an mbarrier is invalidated before its copies were waited for");
                barrier.address = 0;
            }
            std::erase_if(machine.barriers, [](Barrier &barrier) { return !barrier.address; });
        };
    if (code.take_all("arrive", "expect_tx"))
        return [](Warp &warp, Op &op) {
            EACH_OF(lane, warp.mask) {
                Barrier &barrier = barrier_at(warp.shared_address(op, 1, lane));
                barrier.bytes += warp.at(op, 3)[lane], barrier.waiting--;
                advance(barrier);
            }
        };
    return code.take_all("try_wait", "parity") ? try_wait : nullptr;
}

// TMA, in chunks of 16 bytes. Beyond the tensor's edges a load gives zeros and a store does nothing.
template <Access ACCESS> void copy_box(Warp &warp, Op &op) {
    int map_at = ACCESS == READ ? 2 : 0, corner_at = map_at + 2, last_at = corner_at + op.count;
    EACH_OF(lane, warp.mask) {
        TensorMap map;
        memcpy(&map, parameter(warp.global_address(op, map_at, lane), sizeof map), sizeof map);
        u32 start = warp.shared_address(op, ACCESS == READ ? 0 : last_at, lane), elements = 1, element = map.strides[0];
        if (int(map.rank) != op.count) fault("the tensor map has %u dimensions", map.rank);
        require_alignment(start, 128), require_alignment(warp.at(op, corner_at)[lane] * element, 16);
        for (u32 axis = 0; axis < map.rank; axis++) elements *= map.box[axis];
        for (u32 first = 0; first < elements; first += 16 / element) {
            u64 address = map.address;
            i64 inside = 16;
            for (u32 axis = 0, rest = first; axis < map.rank; rest /= map.box[axis++]) {
                i64 index = i64(i32(warp.at(op, corner_at + axis)[lane])) + rest % map.box[axis];
                address += index * map.strides[axis];
                i64 room = index < 0 ? 0 : std::max<i64>(map.sizes[axis] - index, 0);
                inside = std::min(inside, room * (axis ? 16 : element));
            }
            u32 chunk = swizzled(start + first * element, map.swizzle_bytes);
            if (ACCESS == READ)
                start_copy(warp, barrier_at(warp.shared_address(op, last_at, lane)).transfers, chunk, 16, address,
                           inside);
            else if (const u8 *bytes = read_shared_async(warp, warp.stores, chunk); inside)
                memcpy(global<WRITE>(warp, address, inside, bytes), bytes, inside);
        }
        machine.progress++;
    }
}

Handler decode_copy(Opcode &code, Op &op) {
    bool bulk = op.flag = code.take("bulk");
    if (code.take("commit_group")) return [](Warp &warp, Op &op) { commit(op.flag ? warp.stores : warp.copies); };
    if (code.take("wait_group"))
        return code.take("read"),
               [](Warp &warp, Op &op) { wait(warp, op.flag ? warp.stores : warp.copies, warp.at(op, 0)[0]); };
    if (!bulk) return code.take_any("ca", "cg") && code.take_all("shared", "global") ? copy_async : nullptr;
    op.count = code.take("1d") ? 1 : code.take("2d") ? 2 : code.take("3d") ? 3 : 0;
    if (!op.count || !code.take_all("tensor", "global") || !code.take_any("shared::cta", "shared::cluster"))
        return nullptr;
    return code.take("bulk_group")                     ? copy_box<WRITE>
           : code.take("mbarrier::complete_tx::bytes") ? copy_box<READ>
                                                       : nullptr;
}

} // namespace

void require_all_lanes(Warp &warp) {
    if (warp.mask != ALL_LANES) fault("this instruction needs a whole warp, and has the lanes 0x%08x", warp.mask);
}

const u8 *read_shared_async(Warp &warp, Queue &queue, u32 address) {
    Transfer &transfer = queue.transfers.emplace_back(Transfer{shared<READ>(warp, address, 16), {}, 0, 16, 16});
    memcpy(transfer.bytes, transfer.source, 16);
    return transfer.source;
}

void commit(Queue &queue) {
    queue.groups.push_back(queue.transfers.size() - queue.committed);
    queue.committed = queue.transfers.size();
}

void wait(Warp &warp, Queue &queue, size_t groups_left) {
    size_t done = 0;
    for (; queue.groups.size() > groups_left; queue.groups.pop_front()) done += queue.groups.front();
    for (size_t i = 0; i < done; i++) land(warp, queue.transfers[i], machine.epoch + warp.index);
    queue.transfers.erase(queue.transfers.begin(), queue.transfers.begin() + done);
    queue.committed -= done;
}

Handler decode_memory(Opcode &code, Op &op) {
    const std::string &name = code.name;
    if (name == "ld" || name == "st")
        return code.take("global")                      ? decode_access<GLOBAL>(code, op)
               : code.take_any("shared", "shared::cta") ? decode_access<SHARED>(code, op)
               : name == "ld" && code.take("param")     ? decode_access<PARAMETER>(code, op)
                                                        : nullptr;
    if ((name == "ldmatrix" || name == "stmatrix") && code.take_all("sync", "aligned", "m8n8", "shared", "b16")) {
        op.count = code.take("x4") ? 4 : code.take("x2") ? 2 : code.take("x1"), op.flag = code.take("trans");
        return name == "ldmatrix" ? move_matrices<READ> : move_matrices<WRITE>;
    }
    if (name == "mbarrier") return decode_barrier(code, op);
    return name == "cp" && code.take("async") ? decode_copy(code, op) : nullptr;
}
