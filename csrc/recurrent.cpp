// The entry points of the recurrent kernels. The caller has checked every size and pointer.

#include "recurrent_backward.h"
#include "recurrent_forward.h"

namespace {

constexpr Index page = 4096;

template <class Pass>
Index bytes_per_thread(Scan& scan) {
    Shared nowhere;
    Index most = 0;
    for (int rank = 0; rank < scan.threads(); ++rank)
        most = std::max(most, Pass(scan, nowhere, rank).bytes_needed());
    return round_up(most, page);
}

template <class Pass>
int run(Scan& scan) {
    Shared shared;
    shared.workspace = round_up(reinterpret_cast<std::uintptr_t>(scan.workspace), page);
    shared.bytes_per_thread = bytes_per_thread<Pass>(scan);
    int granted = 0;
    in_parallel(scan.threads(), [&](Team team) {
        if (team.rank == 0) granted = team.size;
        if (team.size < scan.threads()) return;
        const FlushDenormals flush;
        Pass(scan, shared, team.rank).run();
    });
#if defined(__SANITIZE_ADDRESS__)
    ASAN_UNPOISON_MEMORY_REGION((void*)shared.workspace, scan.threads() * shared.bytes_per_thread);
#endif
    return granted;
}

template <class Visit>
Index with_pass(Scan& scan, Visit visit) {
    if (scan.is_backward) return scan.is_double ? visit((Backward<double>*)nullptr) : visit((Backward<float>*)nullptr);
    return scan.is_double ? visit((Forward<double>*)nullptr) : visit((Forward<float>*)nullptr);
}

}  // namespace

GV_EXPORT Index GV_NAME(recurrent_workspace)(Scan* scan) {
    return with_pass(*scan, [&](auto* pass) {
        return page + scan->threads() * bytes_per_thread<std::remove_pointer_t<decltype(pass)>>(*scan);
    });
}

// Returns the number of threads that OpenMP granted. If the grid needs more, nothing has been done.
GV_EXPORT Index GV_NAME(recurrent_run)(Scan* scan) {
    return with_pass(*scan, [&](auto* pass) { return run<std::remove_pointer_t<decltype(pass)>>(*scan); });
}
