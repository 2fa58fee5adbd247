/* Loads pair.dll as a plug-in would, and prints what becomes of its threads. */

#include <stdio.h>
#include <windows.h>

#include <tlhelp32.h>

#include "pair.h"

static int threads(void) {
    HANDLE all = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
    THREADENTRY32 each = {.dwSize = sizeof each};
    int count = 0;
    for (BOOL more = Thread32First(all, &each); more; more = Thread32Next(all, &each))
        count += each.th32OwnerProcessID == GetCurrentProcessId();
    CloseHandle(all);
    return count;
}

#define FOUND(name) ((__typeof__(&name))GetProcAddress(dll, #name))

int main(void) {
    static float x[WIDE_INPUT_X_ELEMENTS], alone[WIDE_OUTPUT_ACT1_ELEMENTS], y[WIDE_OUTPUT_ACT1_ELEMENTS];
    static _Alignas(PAIR_WORKSPACE_ALIGNMENT) unsigned char workspace[PAIR_WORKSPACE_BYTES];
    for (int n = 0; n < WIDE_INPUT_X_ELEMENTS; n++) x[n] = (float)n / 8;
    HMODULE dll = LoadLibraryA("pair.dll");
    int before = threads(), wrong = FOUND(pair_set_threads)(1);
    wrong |= FOUND(wide_run)(&(wide_inputs){x}, &(wide_outputs){alone}, &(wide_pools){workspace});
    wrong |= FOUND(pair_set_threads)(3);
    for (int turn = 0; turn < 200; turn++) {
        if (turn % 50 == 0) Sleep(5); /* The threads fall asleep. */
        memset(y, 0, sizeof y);
        wrong |= FOUND(wide_run)(&(wide_inputs){x}, &(wide_outputs){y}, &(wide_pools){workspace});
        wrong |= memcmp(y, alone, sizeof y);
    }
    printf("%d more threads, %s\n", threads() - before, wrong ? "wrong" : "right");
    FreeLibrary(dll);
    printf("freed: %s\n", GetModuleHandleA("pair.dll") ? "loaded" : "gone");
    dll = LoadLibraryA("pair.dll");
    FOUND(pair_stop_threads)();
    FreeLibrary(dll);
    printf("stopped and freed: %s\n", GetModuleHandleA("pair.dll") ? "loaded" : "gone");
    for (int n = 0; n < WIDE_OUTPUT_ACT1_ELEMENTS; n++) printf("%.9g ", y[n]);
    return 0;
}
