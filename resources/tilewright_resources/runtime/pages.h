/* Huge pages, where Linux offers them: a large model then spends less time on translating addresses. */
#ifndef TW_PAGES_H
#define TW_PAGES_H

#include <stddef.h>

/* Both change only the whole huge pages inside the range, keep its contents, and do nothing if the system refuses. */

/* For memory that is written. */
void tw_ask_for_huge_pages(void *start, size_t bytes);

/* For constants, whose file gets no huge pages. A private copy takes their address; other threads may be reading. */
void tw_move_to_huge_pages(const void *start, size_t bytes);

#endif
